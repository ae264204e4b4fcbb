"""Walks from a softmax back to an array in memory, and turns the steps between into options."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax_softmax._backends.choice import KERNEL_DTYPES
from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.graph import Node, Value, is_array
from jax_softmax._fuse.ir.terms import (
    BOOL,
    FLOAT32,
    INT32,
    Term,
    Terms,
    apply,
    cast,
    combined,
    iota,
    is_portable,
    is_widening,
    leaf,
    narrowest,
    number,
    viewed,
)
from jax_softmax._fuse.ir.views import Axes, View, views_of
from jax_softmax._fuse.match import guards, indices, sixteen_bits
from jax_softmax._fuse.match.logits import Guard, Logits, is_moderate, keep
from jax_softmax._fuse.match.look_through import unstopped
from jax_softmax._fuse.match.normalisers import Distribution

_MOST_VALUES_VISITED = 48
_FLOATS = "x", "scale", "cap", "bias"
_WITH_OPERANDS = ("add", "sub", "mul", "div", "select_n", "max", "min", "clamp")


class _Step(NamedTuple):
    kind: str
    operand: Any = None
    fill: float = -math.inf
    may_absorb: bool = False  # Of a sum in 16 bits.


def ways_to_fold(
    distribution: Distribution,
    terms: Terms,
    after: Sequence[View] = (),
    is_frozen: bool = False,
    gives: str = "softmax",
) -> Iterator[Logits]:
    """Each way to read the logits, seen through `after`, from an array that is in memory.

    The kernel `gives` a "softmax", a "log_softmax", or a result for each of the "rows". Only the
    last kind can have a guard.
    """
    last = [_Step("view", view) for view in after]
    if is_frozen:
        last.append(_Step("stop_gradient"))
    if distribution.mask is not None:
        last.insert(0, _Step("where", (terms(distribution.mask), True)))
    pending = [(distribution.logits, distribution.axes, list[_Step]())]
    for _ in range(_MOST_VALUES_VISITED):
        if not pending:
            return
        value, axes, steps = pending.pop()
        if value.dtype in KERNEL_DTYPES and storage.is_stored_or_copied(value):
            start = Logits(leaf(value), axes)
            if not any(step.may_absorb or step.kind == "guard" for step in steps):
                logits = _after(start, [*steps, *last])
            elif gives == "rows":
                logits = _guarded(start, steps, last, distribution)
            else:
                magnified = _magnified(steps) if gives == "softmax" else None
                logits = _after(start, [*magnified, *last]) if magnified else None
            if logits:
                yield logits
        if value.node and all(map(is_array, value.node.inputs)):
            for source, earlier_axes, earlier in _ways_back(value.node, axes, terms):
                if gives == "rows" or all(step.kind != "guard" for step in earlier):
                    pending.append((source, earlier_axes, [*earlier, *steps]))


def _after(start: Logits, steps: Sequence[_Step]) -> Logits | None:
    logits: Logits | None = start
    for step in steps:
        logits = logits and _then(logits, step)
    return logits


def _magnified(steps: Sequence[_Step]) -> list[_Step] | None:
    """Steps that absorb as much in float32. A later fill keeps its rank beside the bias."""
    result, dtype, is_scaled = [], None, False
    for step in steps:
        is_scaled |= dtype is not None and step.kind in ("mul", "div")
        if step.may_absorb:
            dtype = step.operand.dtype
            step = step._replace(operand=sixteen_bits.magnified(step.operand))
        elif dtype is not None and step.kind == "mask":
            if is_scaled and step.fill > -(sixteen_bits.ABSORBS_IN_FLOAT32**2):
                return None
            step = step._replace(fill=sixteen_bits.magnified(number(step.fill, 0), dtype).number)
        result.append(step)
    return result


def _guarded(
    start: Logits, steps: Sequence[_Step], last: Sequence[_Step], distribution: Distribution
) -> Logits | None:
    """The logits if their guards are idle and no bias absorbs them, with the tests for that."""
    kinds = [step.kind for step in steps]
    if "mask" in kinds and "guard" in kinds[kinds.index("mask") :]:
        return None  # It is there to change the fill.
    if (logits := _after(start, [*steps, *last])) is None:
        return None
    given = {value for term in logits.options for value in term.leaves()}
    if start.source in given:
        return None
    given.add(start.source)
    terms = Terms(given, opens_floats=True)
    places = [step.operand for step in steps if step.kind == "guard"]
    tests = [guards.idleness(node, position, terms) for node, position in places]
    written = terms(distribution.logits)
    frame = _after(start, [step for step in steps if step.kind == "view"])
    if frame is None or any({*test.leaves()} != {start.source} for test in tests):
        return None
    if any(v not in given and v.shape == written.shape for v in written.leaves()):
        return None
    if (as_written := _after(frame.but(x=_lined_up(written, frame)), last)) is None:
        return None
    is_unmasked = None
    if logits.bias and any(step.may_absorb for step in steps):
        smallest = number(sixteen_bits.SMALLEST_MASK, len(logits.x.shape))
        is_small = apply("lt", apply("abs", cast(logits.bias, FLOAT32)), smallest)
        is_unmasked = keep([is_small, *logits.masks])
    # Tests of one shape make one pass.
    joined = (
        keep([t for t in tests if t.shape == s]) for s in dict.fromkeys(t.shape for t in tests)
    )
    return logits.but(guard=Guard(tuple(filter(None, joined)), is_unmasked, as_written))


def _lined_up(term: Term, frame: Logits) -> Term:
    """With the frame's `x`, and with no view of that, so that a gradient can be written over it."""
    if frame.source not in term.leaves():
        return frame.pull(term)
    if term.is_elementwise:
        return term.with_args(*(_lined_up(arg, frame) for arg in term.args))
    return frame.x


def _ways_back(node: Node, axes: Axes, terms: Terms) -> Iterator[tuple[Value, Axes, list[_Step]]]:
    """Each input that could be the logits, and the steps from it to the node's result."""
    result = node.outputs[0]
    if (views := views_of(node)) is not None:
        moved: Axes | None = axes
        for view in views[::-1]:
            if not is_portable(view, result) or view.kind == "broadcast" or moved is None:
                return
            moved = moved if _drops_last_columns(view, moved) else view.inverse().moved(moved)
        if moved is not None:
            yield node.inputs[0], moved, [_Step("view", view) for view in views]
        return
    for position, source in enumerate(node.inputs):
        if source.shape != result.shape or not is_widening(source.dtype, result.dtype):
            continue
        others = [*node.inputs[:position], *node.inputs[position + 1 :]]
        if others and node.name not in _WITH_OPERANDS:
            return
        operands = [narrowest(terms.of_operand(other, len(result.shape))) for other in others]
        if guards.is_guard(node, position, operands):
            yield source, axes, [_Step("guard", (node, position))]
        if steps := _steps(node, position, operands, axes):
            yield source, axes, steps


def _steps(node: Node, position: int, operands: list[Term], axes: Axes) -> list[_Step] | None:
    name, dtype = node.name, node.outputs[0].dtype
    negate = _Step("mul", number(-1, len(node.outputs[0].shape), dtype))
    if name in ("convert_element_type", "pvary", "copy", "stop_gradient", "tanh"):
        return [_Step(name)]
    if name == "sharding_constraint":
        return [_Step("constraint", node)]
    if name == "neg":
        return [negate]
    if name in ("add", "sub"):
        bias = apply("neg", *operands) if (name, position) == ("sub", 0) else operands[0]
        is_peak = bias.is_per_row(axes) and any(
            unstopped(value)[0].made_by("reduce_max") for value in bias.leaves()
        )
        may_absorb = dtype.itemsize == 2 and not is_peak and sixteen_bits.may_absorb(bias)
        if may_absorb and not sixteen_bits.is_the_bias(bias, node.inputs[position]):
            return None
        add = _Step("shift" if is_peak else "add", bias, may_absorb=may_absorb)
        return [negate, add] if (name, position) == ("sub", 1) else [add]
    if name == "mul" or (name == "div" and position == 0):
        return [_Step(name, operands[0])] if operands[0].is_per_row(axes) else None
    if name == "select_n" and len(operands) == 2 and operands[0].dtype == BOOL:
        mask, fill = operands[0], operands[1].number
        if fill is not None and fill < math.inf:
            return [_Step("mask", (mask, position == 2), fill)]
    return None


def _then(logits: Logits, step: _Step) -> Logits | None:
    """The logits after one more step, if options can still express them."""
    if step.kind == "view":
        return _viewed(logits, step.operand)
    if step.kind in ("mul", "div", "add") and logits.bias and logits.bias.is_per_row(logits.axes):
        return None  # That bias may cancel a large offset, which another order would round.
    if step.kind in ("mul", "div"):
        return _scaled(logits, step.kind, logits.pull(step.operand))
    if step.kind == "shift" and logits.bias:
        return None  # The maximum may cancel a mask, after that has absorbed the logits.
    if step.kind in ("add", "shift"):
        if logits.masks and logits.fill != -math.inf:
            return None
        addend, late = logits.pull(step.operand), logits.late_bias
        if len(logits.masks) > len(logits.cuts):
            late = combined("add", late, addend)
        return logits.but("bias", bias=combined("add", logits.bias, addend), late_bias=late)
    if step.kind in ("mask", "where"):
        if logits.masks and logits.fill != step.fill:
            return None
        pulled = dict.fromkeys(map(logits.pull, indices.conditions(*step.operand)))
        new = tuple(mask for mask in pulled if mask not in logits.masks)
        unwritten = new if step.kind == "where" else logits.unwritten
        return logits.but("mask", masks=logits.masks + new, unwritten=unwritten, fill=step.fill)
    if step.kind == "constraint":
        x = logits.x
        return (
            None
            if logits.views
            else logits.but(x=Term(step.kind, x.shape, x.dtype, (x,), step.operand))
        )
    if step.kind == "tanh":
        is_first = not (logits.cap or logits.bias) and len(logits.masks) == len(logits.cuts)
        return logits.but("softcap", cap=number(1, len(logits.x.shape))) if is_first else None
    if step.kind == "stop_gradient":
        floats = {name: getattr(logits, name) for name in (*_FLOATS, "late_bias")}
        return logits.but(
            **{name: term and apply(step.kind, term) for name, term in floats.items()}
        )
    return logits.but({"convert_element_type": "cast", "guard": "guard"}.get(step.kind))


def _scaled(logits: Logits, op: str, factor: Term) -> Logits | None:
    if factor.number == 1:
        return logits
    fill = logits.fill
    if logits.masks and (fill != -math.inf or factor.number is not None):
        if not is_moderate(factor.number):
            return None
        # In the code's own dtype, where it may overflow.
        fill = apply(op, number(fill, len(factor.shape), factor.dtype), factor).number
    name = "scale" if logits.cap is None else "cap"
    changes = {name: combined(op, getattr(logits, name), factor), "fill": fill}
    bias = logits.bias and combined(op, apply("settled", logits.bias), factor)
    return logits.but("scale", bias=bias, **changes)


def _viewed(logits: Logits, view: View) -> Logits | None:
    axes: Axes | None = logits.axes
    for earlier in logits.views:
        axes = axes and (earlier.moved(axes) or axes)
    if axes is None or view.is_idle:
        return logits
    if _drops_last_columns(view, axes):
        columns = iota(view.before, axes[0])
        inside = apply("lt", columns, number(view.after[axes[0]], len(view.before), INT32))
        masked = _then(logits, _Step("mask", (inside, True)))
        cuts = (*logits.cuts, *masked.masks[len(logits.masks) :]) if masked else ()
        return masked and masked.but("slice", views=(*logits.views, view), cuts=cuts)
    if (moved := view.moved(axes)) is None:
        return None
    is_uniform = not logits.masks and all(term.size == 1 for term in logits.options)
    if view.keeps_order and not logits.views and is_uniform:
        # Reshaping `x` is free, and spares later operands from being reshaped.
        floats = {name: getattr(logits, name) for name in _FLOATS}
        changes: dict[str, Any] = {
            name: term and viewed(term, view) for name, term in floats.items()
        }
        return logits.but(axes=moved, **changes)
    return logits.but(None if view.keeps_order else view.kind, views=(*logits.views, view))


def _drops_last_columns(view: View, axes: Axes) -> bool:
    """As code does that has padded its vocabulary."""
    axis, *others = axes
    is_cut = view.kind == "slice" and view.before[axis] != view.after[axis]
    return is_cut and not others and view.numbers[axis] == 0
