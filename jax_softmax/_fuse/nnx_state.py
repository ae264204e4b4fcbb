"""Traces a call on copies of its nnx objects, which refuse to change under another trace."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_softmax._fuse.ir.trees import taken_out

# A call to trace, and what takes its result and then updates the originals.
Isolated = tuple[Callable[[], Any], Callable[[Any], Any]]

_OBJECT = object()  # Holds the place of one that is returned.


def is_object(candidate: Any) -> bool:
    nnx: Any = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(candidate, nnx.Pytree | nnx.Variable)


@contextlib.contextmanager
def isolated(function: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[Isolated]:
    nnx: Any = sys.modules.get("flax.nnx")
    if is_object(function):
        function, args = operator.call, (function, *args)
    elif is_object(owner := getattr(function, "__self__", None)):
        function, args = function.__func__, (owner, *args)  # type: ignore[attr-defined]
    objects, with_objects = taken_out((args, kwargs), is_object)
    if not objects:
        yield functools.partial(function, *args, **kwargs), lambda result: result
        return

    tag = object()

    def call() -> Any:
        with nnx.merge_context(tag, True) as inner:
            copies = inner.merge(structure, jax.tree.map(_copied, state, is_leaf=is_object))
        before = _snapshot(nnx, copies)
        args, kwargs = with_objects(copies)
        result = function(*args, **kwargs)
        returned, with_returned = taken_out(result, is_object)
        after = _snapshot(nnx, copies)
        if returned or after[0] != before[0]:
            with nnx.split_context(tag) as inner:
                return with_returned([_OBJECT] * len(returned)), *inner.split((copies, returned))
        # Writing only these lets a frozen model belong to an outer trace.
        changed = [
            (path, entry)
            for path, (entry, arrays) in after[1].items()
            if list(map(id, arrays)) != list(map(id, before[1][path][1]))
        ]
        return result, None, nnx.from_flat_state(changed)

    def finish(outcome: Any) -> Any:
        result, new_structure, new_state = outcome
        if new_structure is None:
            nnx.update(objects, new_state)
            return result
        with nnx.merge_context(tag, False) as outer:
            _, returned = outer.merge(new_structure, new_state)
        return taken_out(result, lambda leaf: leaf is _OBJECT)[1](returned)

    with nnx.update_context(tag):
        with nnx.split_context(tag) as outer:
            structure, state = outer.split(objects)
        yield call, finish


def _copied(entry: Any) -> Any:
    """A ref is given bare, since nnx would copy one inside a variable, and its updates be lost."""
    if is_object(entry) and isinstance(ref := entry.get_raw_value(), jax.Ref):
        return ref
    return jax.tree.map(lambda array: array, entry)


def _snapshot(nnx: Any, objects: list[Any]) -> tuple[Any, dict[Any, tuple[Any, list[Any]]]]:
    """Their structure, and each entry of their state with the arrays that it now holds."""
    structure, state = nnx.split(objects)
    entries = nnx.to_flat_state(state)
    return structure, {path: (entry, jax.tree.leaves(entry)) for path, entry in entries}
