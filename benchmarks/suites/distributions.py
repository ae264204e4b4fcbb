"""The functions with one result a row, beside the ways to write each in stock JAX."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array

import jax_softmax
from benchmarks import tables, targets
from benchmarks.case import DTYPES, Case, Draw
from benchmarks.results import Run
from benchmarks.suite import Suite
from benchmarks.suites.options import SOFTCAP, percent
from benchmarks.targets import Verdict
from benchmarks.work import Function, Noise, Work, widened

_IGNORED = 255  # As in segmentation data sets.


def _work(
    case: Case, second: Callable[[Noise], Array] | None, ours: Function, **stock: Function
) -> Work:
    """`stock` takes capped float32 logits. A "both" case has the gradient of the first operand."""

    def operands(noise: Noise) -> tuple[Array, ...]:
        return (
            (noise.logits(case.shape, case.dtype), second(noise))
            if second
            else (noise.logits(case.shape, case.dtype),)
        )

    def directed(function: Function) -> Function:
        if case.direction == "forward":
            return function
        return jax.value_and_grad(lambda *operands: jnp.array(function(*operands)).sum())

    def from_logits(function: Function) -> Function:
        return directed(lambda x, *rest: function(_capped(case, x), *rest))

    softcap = SOFTCAP if "softcap" in case.options else None
    inputs = 2 if case.op in ("kl_divergence", "soft_cross_entropy") else 1
    first, *others = stock
    return Work(
        operands,
        directed(functools.partial(ours, axis=case.axis, softcap=softcap)),
        from_logits(stock[first]),
        "by_log_entry" if case.direction == "forward" else "by_norm",
        case.elements * (inputs if case.direction == "forward" else 2 * inputs + 1),
        {f"xla/{name}": from_logits(stock[name]) for name in others},
    )


def _capped(case: Case, x: Array) -> Array:
    return SOFTCAP * jnp.tanh(widened(x) / SOFTCAP) if "softcap" in case.options else widened(x)


def _labels(case: Case, noise: Noise) -> Array:
    shape = list(case.shape)
    del shape[case.axis]
    labels = noise.integers(tuple(shape), case.width)
    if "ignore_index" in case.options:
        return jnp.where(noise.integers(labels.shape, 16) == 0, _IGNORED, labels)
    return labels


def _gathered(case: Case, values: Array, labels: Array) -> Array:
    picked = jnp.take_along_axis(values, jnp.expand_dims(labels, case.axis), case.axis)
    return picked.squeeze(case.axis)


def _by_one_hot(case: Case, values: Array, labels: Array) -> Array:
    return (jax.nn.one_hot(labels, case.width, axis=case.axis) * values).sum(case.axis)


def _cross_entropy(case: Case) -> Work:
    ignore_index = _IGNORED if "ignore_index" in case.options else None

    def ignoring(loss: Function) -> Function:
        def masked(z: Array, labels: Array) -> Array:
            counts = labels != ignore_index
            return jnp.where(counts, loss(z, jnp.where(counts, labels, 0)), 0)

        return loss if ignore_index is None else masked

    def optax_loss(z: Array, labels: Array) -> Array:
        import optax

        return optax.softmax_cross_entropy_with_integer_labels(z, labels, case.axis)

    log_softmax = functools.partial(jax.nn.log_softmax, axis=case.axis)
    return _work(
        case,
        functools.partial(_labels, case),
        functools.partial(jax_softmax.cross_entropy, ignore_index=ignore_index),
        optax=ignoring(optax_loss),
        one_hot=ignoring(lambda z, labels: -_by_one_hot(case, log_softmax(z), labels)),
        gather=ignoring(lambda z, labels: -_gathered(case, log_softmax(z), labels)),
    )


def _entropy_from_logs(case: Case, z: Array) -> Array:
    log_p = jax.nn.log_softmax(z, case.axis)
    return -(jnp.exp(log_p) * log_p).sum(case.axis)


def _entropy_from_logsumexp(case: Case, z: Array) -> Array:
    return jax.nn.logsumexp(z, case.axis) - (jax.nn.softmax(z, case.axis) * z).sum(case.axis)


def _entropy(case: Case) -> Work:
    return _work(
        case,
        None,
        jax_softmax.entropy,
        log_softmax=functools.partial(_entropy_from_logs, case),
        logsumexp=functools.partial(_entropy_from_logsumexp, case),
    )


def _log_prob_and_entropy(case: Case) -> Work:
    def from_logs(pick: Function, z: Array, labels: Array) -> tuple[Array, Array]:
        return pick(case, jax.nn.log_softmax(z, case.axis), labels), _entropy_from_logs(case, z)

    def from_logsumexp(z: Array, labels: Array) -> tuple[Array, Array]:
        log_prob = _gathered(case, z, labels) - jax.nn.logsumexp(z, case.axis)
        return log_prob, _entropy_from_logsumexp(case, z)

    return _work(
        case,
        functools.partial(_labels, case),
        functools.partial(jax_softmax.log_prob, return_entropy=True),
        gather=functools.partial(from_logs, _gathered),
        one_hot=functools.partial(from_logs, _by_one_hot),
        logsumexp=from_logsumexp,
    )


def _kl_divergence(case: Case) -> Work:
    axis = case.axis

    def from_logs(student: Array, teacher: Array) -> Array:
        log_p = jax.nn.log_softmax(_capped(case, teacher), axis)
        return (jnp.exp(log_p) * (log_p - jax.nn.log_softmax(student, axis))).sum(axis)

    def from_logsumexp(student: Array, teacher: Array) -> Array:
        teacher = _capped(case, teacher)
        gap = jax.nn.logsumexp(student, axis) - jax.nn.logsumexp(teacher, axis)
        return (jax.nn.softmax(teacher, axis) * (teacher - student)).sum(axis) + gap

    return _work(
        case,
        lambda noise: noise.logits(case.shape, case.dtype),
        lambda student, teacher, **options: jax_softmax.kl_divergence(teacher, student, **options),
        log_softmax=from_logs,
        logsumexp=from_logsumexp,
    )


def _soft_cross_entropy(case: Case) -> Work:
    axis = case.axis

    def from_logsumexp(z: Array, targets: Array) -> Array:
        return jax.nn.logsumexp(z, axis) * widened(targets).sum(axis) - (targets * z).sum(axis)

    return _work(
        case,
        lambda noise: (noise.normal(case.shape, jnp.float32) ** 2 / case.width).astype(case.dtype),
        jax_softmax.soft_cross_entropy,
        log_softmax=lambda z, targets: -(targets * jax.nn.log_softmax(z, axis)).sum(axis),
        logsumexp=from_logsumexp,
    )


_WORKS: dict[str, Callable[[Case], Work]] = {
    "cross_entropy": _cross_entropy,
    "entropy": _entropy,
    "log_prob": _log_prob_and_entropy,
    "kl_divergence": _kl_divergence,
    "soft_cross_entropy": _soft_cross_entropy,
}


def _cases() -> Iterator[Case]:
    logits = (4096, 128256)
    for op in _WORKS:
        for direction in ("both",) if op == "cross_entropy" else ("forward", "both"):
            yield Case("distributions", op, logits, direction=direction)
    loss = functools.partial(Case, "distributions", "cross_entropy", direction="both")
    yield loss(logits, options=("softcap",))
    yield loss((16, 21, 512, 512), 1, options=("ignore_index",))


def _drawn(draw: Draw) -> Iterator[Case]:
    op, shape = draw.choice(list(_WORKS)), draw.filled(draw.size(1000, 262144))
    dtype, direction = draw.choice(DTYPES), draw.choice(("forward", "both"))
    yield Case("drawn distributions", op, shape, -1, dtype, direction)


def _table(run: Run) -> str:
    drawn = tables.drawn(run.results, "the time over the floor", lambda r: r.over("floor"))
    return tables.join([tables.single_cases(run.of("distributions")), drawn])


def _targets(run: Run) -> Iterator[Verdict]:
    losses = [result for result in run.results if result.case.op == "cross_entropy"]
    for options, limit in ((), 1.08), (("softcap",), 1.5), (("ignore_index",), 1.25):
        group = [result for result in losses if result.case.options == options]
        yield targets.over_floor(" with ".join(["cross_entropy", *options]), group, limit)
    yield targets.over_floor("distributions", [r for r in run.results if r not in losses], 1.2)
    yield targets.over_peer("distributions", run.results, "xla", 1)
    yield targets.scratch_within("scratch over 1% of the logits", run.results, percent)


SUITE = Suite(
    ("distributions",),
    _cases,
    lambda case: _WORKS[case.op](case),
    _table,
    {"cuda": _targets},
    _drawn,
    draws=6,
)
