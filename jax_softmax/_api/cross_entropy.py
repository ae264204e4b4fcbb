"""cross_entropy, and the other forms of it that the package builds on."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_softmax._api import arguments, typed
from jax_softmax._api.arguments import Axis, AxisName
from jax_softmax._api.labels import Labelled, host_labels, labelled, nan_unless
from jax_softmax._backends.call import Setting
from jax_softmax._backends.choice import arithmetic_dtype, requested_backend
from jax_softmax._backends.mesh import shard_together, vary_over
from jax_softmax._ops.loss import FINISH, LogTerms, LogTermsFunction, Loss
from jax_softmax._ops.operands import both, one_or_nan, only
from jax_softmax._primitive.multiplication import multiplied, weighed


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    axis_name: AxisName = None,
    backend: str | None = None,
) -> jax.Array:
    """The softmax cross-entropy of each row against an integer label, in float32.

    With `z` the logits after `scale` and `softcap`, and `s` the smoothing, it is
    `lse - (1 - s) * z[label] - s * mean(z) + z_loss * lse**2`.

    Args:
      logits: The input.
      labels: Integers that broadcast against `logits` without `axis`. One out of range gives NaN.
      axis: The classes' axis. Several count as one, in the order given.
      where: A boolean mask of classes, which broadcasts against `logits`. As in optax, one with
        the labels' shape masks whole rows; one that fits both ways is refused. A masked label
        gives +inf, and a row with no class left 0, each with gradient 0.
      ignore_index: A label that gives loss 0 and gradient 0.
      label_smoothing: A scalar from 0 to 1.
      z_loss: A scalar, at least 0.
      scale: As in `softmax`.
      softcap: As in `softmax`.
      axis_name: As in `softmax`. Labels number the classes of all devices.
      backend: As in `softmax`.
    """
    labels, ignore_index = host_labels(labels, ignore_index)
    return _cross_entropy(
        _static(axis, ignore_index, softcap, axis_name, backend),
        arguments.as_array("logits", logits),
        labels,
        arguments.optional_array("where", where),
        arguments.optional_array("scale", scale),
        *coefficients(label_smoothing, z_loss),
    )


def loss_and_gradient(
    logits: ArrayLike,
    labels: ArrayLike,
    weight: ArrayLike,
    *,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    axis_name: AxisName = None,
    backend: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Each row's `cross_entropy` over the last axis, and the gradient of `sum(weight * loss)`.

    One pass gives both, and writes the gradient over the logits. If the caller still needs them,
    XLA copies them first. Derivatives of either result come from the jax.numpy definition.
    """
    labels, ignore_index = host_labels(labels, ignore_index)
    return _loss_and_gradient(
        _static(-1, ignore_index, softcap, axis_name, backend),
        arguments.as_array("logits", logits),
        labels,
        arguments.as_array("weight", weight),
        arguments.optional_array("scale", scale),
        *coefficients(label_smoothing, z_loss),
    )


def log_terms(
    logits: ArrayLike,
    labels: ArrayLike | None,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    bias: ArrayLike | None = None,
    with_mean: bool = False,
    axis_name: AxisName = None,
    backend: str | None = None,
) -> LogTerms:
    """What the loss is made of, from one kernel each way, for a caller with its own formula.

    `where` masks classes. A label out of range has a `log_prob` with no meaning. With labels or the
    mean, a row with no class kept gives zeros.
    """
    static = _static(axis, None, softcap, axis_name, backend)
    labels = None if labels is None else host_labels(labels)[0]
    return _log_terms(static, with_mean, logits, labels, where, scale, bias)


def log_terms_and_gradient(
    logits: ArrayLike,
    labels: ArrayLike,
    weight: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    axis_name: AxisName = None,
) -> tuple[LogTerms, jax.Array]:
    """`log_terms` over the last axis, and the gradient of `-sum(weight * log_prob)`.

    It is one pass, as `loss_and_gradient` is. A label out of range has the logit 0.
    """
    static = _static(-1, None, softcap, axis_name, None)
    return _log_terms_and_gradient(static, logits, labels, weight, scale)


class _Static(NamedTuple):
    axis: tuple[int, ...] | None
    ignore_index: int | None
    softcap: float
    axis_names: tuple[Hashable, ...]
    backend: str

    def setting(self, axis: int, *dtypes: jnp.dtype) -> Setting:
        return arguments.setting(self.backend, (axis,), self.axis_names, self.softcap, *dtypes)


def _static(
    axis: Axis,
    ignore_index: int | None,
    softcap: float | None,
    axis_name: AxisName,
    backend: str | None,
) -> _Static:
    return _Static(
        arguments.static_axis(axis),
        ignore_index,
        arguments.check_softcap(softcap),
        arguments.static_axis_names(axis_name),
        requested_backend(backend, "cross_entropy", has_ascend_kernel=False),
    )


def coefficients(label_smoothing: Any, z_loss: Any) -> tuple[Any, Any]:
    smoothing = _coefficient("label_smoothing", label_smoothing, highest=1)
    return smoothing, _coefficient("z_loss", z_loss, highest=float("inf"))


def _coefficient(name: str, value: Any, highest: float) -> Any:
    """None for a plain 0, so that its term is never computed."""
    if isinstance(value, int | float | np.integer | np.floating):
        if not 0 <= value <= highest:
            raise ValueError(f"{name} must be between 0 and {highest}, not {value}")
        return value or None
    if jnp.ndim(value := arguments.as_array(name, value)):
        raise ValueError(f"{name} must be a scalar, not an array of shape {value.shape}")
    return value


@typed.jit
def _cross_entropy(
    static: _Static, logits: Any, labels: Any, where: Any, scale: Any, smoothing: Any, z_loss: Any
) -> jax.Array:
    where, row_mask = _classes_or_rows(where, jnp.shape(logits), static.axis)
    rows = labelled(
        *arguments.row_options(logits, where, scale), labels, static.axis, static.axis_names
    )
    if row_mask is not None:
        row_mask = arguments.per_row("where", row_mask, rows.logits.shape, [rows.axis])
    is_counted = both(rows.are_not(static.ignore_index), row_mask)
    is_masked, labels = rows.are_masked(static.axis_names), rows.local_labels
    terms = LogTermsFunction(
        setting=static.setting(rows.axis),
        options=rows.options,
        logits=rows.logits,
        labels=labels if is_masked is None else jnp.where(is_masked, -1, labels),
        is_counted=is_counted,
    )(smoothing is not None)
    if where is not None:
        is_counted = both(is_counted, terms.classes != 0)
    is_valid = only(is_counted, rows.is_valid, True)
    loss = _loss(terms, smoothing, z_loss)
    if is_masked is not None:
        # Under full smoothing the label has no weight.
        is_impossible = only(is_counted, is_masked, False) & (smoothing is None or smoothing != 1)
        loss = jnp.where(is_impossible, jnp.inf, loss)
        is_valid &= ~is_impossible | (terms.log_sum.real < jnp.inf)  # It hides no NaN or +inf.
    return nan_unless(is_valid, loss).squeeze(rows.axis)


@typed.jit
def _loss_and_gradient(
    static: _Static, logits: Any, labels: Any, weight: Any, scale: Any, smoothing: Any, z_loss: Any
) -> tuple[jax.Array, jax.Array]:
    rows = labelled(*arguments.row_options(logits, None, scale), labels, (-1,), static.axis_names)
    is_counted = rows.are_not(static.ignore_index)
    is_valid = only(is_counted, rows.is_valid, True)
    weight = only(is_counted, _per_row(rows, "weight", weight)) * jnp.ones_like(
        is_valid, arithmetic_dtype(rows.logits.dtype)
    )
    weight = weighed(weight, one_or_nan(is_valid, weight.dtype))
    terms, d_logits = _in_one_pass(static, rows, is_counted, weight, smoothing, z_loss)
    return nan_unless(is_valid, _loss(terms, smoothing, z_loss)).squeeze(rows.axis), d_logits


@typed.jit
def _log_terms_and_gradient(
    static: _Static, logits: Any, labels: Any, weight: Any, scale: Any
) -> tuple[LogTerms, jax.Array]:
    rows = labelled(*arguments.row_options(logits, None, scale), labels, (-1,), static.axis_names)
    terms, d_logits = _in_one_pass(static, rows, None, _per_row(rows, "weight", weight), None, None)
    return jax.tree.map(lambda term: term.squeeze(rows.axis), terms), d_logits


def _in_one_pass(
    static: _Static, rows: Labelled, is_counted: Any, weight: jax.Array, smoothing: Any, z_loss: Any
) -> tuple[LogTerms, jax.Array]:
    op = Loss(
        setting=static.setting(rows.axis, rows.logits.dtype).but(in_place=True),
        options=rows.options,
        logits=vary_over(rows.logits, static.axis_names),
        labels=rows.local_labels,
        is_counted=is_counted,
        weight=weight,
        smoothing=_per_row(rows, "label_smoothing", smoothing),
        z_loss=_per_row(rows, "z_loss", z_loss),
    )
    fields = FINISH if smoothing is not None else FINISH[: FINISH.index("total")]
    found = Loss.of(op.setting, shard_together(op.arrays)).run("d_logits", *fields)
    return found.terms(is_counted), found.d_logits


def _per_row(rows: Labelled, name: str, value: Any) -> Any:
    if value is None:
        return None
    value = jnp.asarray(value).astype(arithmetic_dtype(rows.logits.dtype))
    return arguments.per_row(name, value, rows.logits.shape, [rows.axis])


@functools.partial(typed.jit, static=2)
def _log_terms(
    static: _Static, with_mean: bool, logits: Any, labels: Any, where: Any, scale: Any, bias: Any
) -> LogTerms:
    logits, options = arguments.row_options(logits, where, scale, bias)
    rows = labelled(
        logits, options, 0 if labels is None else labels, static.axis, static.axis_names
    )
    terms = LogTermsFunction(
        setting=static.setting(rows.axis),
        options=rows.options,
        logits=rows.logits,
        labels=None if labels is None else rows.local_labels,
    )(with_mean)
    return jax.tree.map(lambda term: term.squeeze(rows.axis), terms)


def _classes_or_rows(
    where: Any, shape: tuple[int, ...], axis: tuple[int, ...] | None
) -> tuple[jax.Array | None, jax.Array | None]:
    """`where` as a mask of classes, or else of whole rows."""
    if where is None:
        return None, None
    where, axes = arguments.as_mask(where), arguments.canonical_axes(axis, len(shape))
    has_their_rank = where.ndim == len(shape) - len(axes)
    masks_rows = has_their_rank and arguments.has_one_a_row("where", where.shape, shape, axes)
    return (None, where) if masks_rows else (where, None)


def _loss(terms: LogTerms, smoothing: Any, z_loss: Any) -> jax.Array:
    assert terms.log_prob is not None
    log_likelihood = terms.log_prob
    if terms.mean_log_prob is not None:
        log_likelihood = _weigh(1 - smoothing, log_likelihood) + _weigh(
            smoothing, terms.mean_log_prob
        )
    loss = 0 - log_likelihood  # Never -0.
    if z_loss is None:
        return loss
    lse = terms.max.astype(loss.dtype) + terms.log_sum
    return loss + _weigh(z_loss, multiplied(lse, lse))


def _weigh(weight: Any, term: jax.Array) -> jax.Array:
    """A term of weight 0 is left out, even an infinite one."""
    weight = jnp.asarray(weight).astype(term.dtype)
    return multiplied(jnp.where((weight == 0) & ~jnp.isfinite(term), 0, term), weight)
