"""Whether a kernel could make XLA gather rows that are cut over an Auto mesh."""

import contextlib
import math

import jax
from jax.sharding import PartitionSpec

from jax_softmax._backends import choice, native
from jax_softmax._backends.mesh import spec_names
from jax_softmax._fuse.ir.graph import ELEMENTWISE, MARKS, VIEWS, Value
from jax_softmax._fuse.match.logits import Logits


def may_gather(logits: Logits, gives_rows: bool) -> bool:
    """A kernel with one result a row never does, since it takes each row in pieces."""
    can_be_cut = native.can_be_cut(logits.width, _auto_devices(logits.source))
    return can_be_cut and not gives_rows and not _is_taken_whole(logits)


def never_gathering(logits: Logits) -> contextlib.AbstractContextManager[None]:
    """A mesh that only `jit`'s `in_shardings` name shows first when the program is lowered."""
    return choice.avoids_gathers(not _is_taken_whole(logits))


def _is_taken_whole(logits: Logits) -> bool:
    return _is_known_whole(logits) or _are_scores(logits.source) or _reach_own_call(logits.source)


def _is_known_whole(logits: Logits) -> bool:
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


def _are_scores(value: Value) -> bool:
    """Models split attention by batch and head. A vocabulary comes from a product with no batch."""
    while node := value.made_by(*VIEWS, *MARKS, "convert_element_type"):
        value = node.inputs[0]
    product = value.made_by("dot_general")
    return product is not None and bool(product.params["dimension_numbers"][1][0])


def _reach_own_call(value: Value) -> bool:
    """Whether the code itself calls our softmax, which would gather just as much."""
    while not any(call.is_ours for user in value.users for call in user.calls):
        if (user := value.only_user) is None or user.name not in ELEMENTWISE | VIEWS | MARKS:
            return False
        value = user.outputs[0]
    return True


def devices(value: Value) -> int:
    """How many may split the value: those that its type names, and all of an Auto mesh."""
    sharding = value.aval.sharding
    named = (sharding.mesh.shape[name] for entry in sharding.spec for name in spec_names(entry))
    return math.prod(named) * _auto_devices(value)


def _auto_devices(value: Value) -> int:
    meshes = (value.aval.sharding.mesh, jax.sharding.get_abstract_mesh())
    mesh = meshes[0] if meshes[0].axis_names else meshes[1]
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)
