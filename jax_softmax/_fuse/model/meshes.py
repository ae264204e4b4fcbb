"""Whether a kernel could make XLA gather rows that are cut over an Auto mesh."""

import contextlib
import math

import jax
from jax.sharding import PartitionSpec

from jax_softmax._backends import choice, native
from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.match.logits import Logits


def is_known_whole(logits: Logits) -> bool:
    """Whether a sharding constraint keeps each row on one device."""
    x = logits.x
    while x.op == "stop_gradient":
        (x,) = x.args
    mark = (
        x.what if x.op == "constraint" else x.op == "leaf" and x.what.made_by("sharding_constraint")
    )
    spec = getattr(mark.params.get("sharding"), "spec", None) if mark else None
    if not isinstance(spec, PartitionSpec):
        return False
    return all(axis >= len(spec) or spec[axis] is None for axis in logits.axes)


def may_gather(logits: Logits, gives_rows: bool) -> bool:
    devices = _auto_devices(logits.source)
    if devices == 1 or is_known_whole(logits):
        return False
    # A kernel with one result a row takes a wide row in pieces.
    return not (gives_rows and native.has_piece_for_each(logits.width, devices))


def never_gathering(logits: Logits) -> contextlib.AbstractContextManager[None]:
    """A mesh that only `jit`'s `in_shardings` name shows first when the program is lowered."""
    return choice.avoids_gathers(not is_known_whole(logits))


def is_row_sharded(logits: Logits) -> bool:
    """On an Explicit mesh."""
    return any(logits.source.aval.sharding.spec) and (
        logits.source.shape != logits.x.shape
        or any(logits.source.aval.sharding.spec[axis] for axis in logits.axes)
    )


def _auto_devices(value: Value) -> int:
    meshes = (value.aval.sharding.mesh, jax.sharding.get_abstract_mesh())
    mesh = meshes[0] if meshes[0].axis_names else meshes[1]
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)
