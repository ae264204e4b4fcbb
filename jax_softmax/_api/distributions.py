"""log_prob, entropy, kl_divergence and soft_cross_entropy."""

import functools
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_softmax._api import arguments, typed
from jax_softmax._api.arguments import Axis, AxisName
from jax_softmax._api.labels import host_labels, labelled, nan_unless
from jax_softmax._backends.call import Options, Setting
from jax_softmax._backends.choice import arithmetic_dtype, requested_backend
from jax_softmax._ops.entropy import EntropyFunction
from jax_softmax._ops.kl import KlFunction
from jax_softmax._ops.operands import both
from jax_softmax._ops.soft_targets import SoftTargetsFunction

# Both a temperature and its inverse must be normal float32 numbers.
_COLDEST, _HOTTEST = 2.0**-126, 2.0**126


class Rate(NamedTuple):
    """1 / temperature, which the package's own callers may pass as a `temperature`.

    It may be 0 or negative, as a scale in the code that `fuse` replaces may.
    """

    value: ArrayLike


@overload
def log_prob(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = ...,
    where: ArrayLike | None = ...,
    *,
    temperature: ArrayLike = ...,
    softcap: float | None = ...,
    axis_name: AxisName = ...,
    backend: str | None = ...,
    return_entropy: Literal[False] = ...,
) -> jax.Array: ...


@overload
def log_prob(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = ...,
    where: ArrayLike | None = ...,
    *,
    temperature: ArrayLike = ...,
    softcap: float | None = ...,
    axis_name: AxisName = ...,
    backend: str | None = ...,
    return_entropy: Literal[True],
) -> tuple[jax.Array, jax.Array]: ...


def log_prob(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    axis_name: AxisName = None,
    backend: str | None = None,
    return_entropy: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`log p[label]` for each row, in float32.

    `p` is the softmax of `softcap * tanh(logits / softcap) / temperature` over the kept classes.

    Args:
      logits: The input.
      labels: Integers that broadcast against `logits` without `axis`. A masked one gives -inf, and
        one out of range NaN.
      axis: The classes' axis. Several count as one, in the order given.
      where: A boolean mask of classes, which broadcasts against `logits`.
      temperature: Positive and differentiable: a scalar, or one a row, with or without `axis`.
      softcap: A positive number, known at trace time.
      axis_name: As in `softmax`. Labels number the classes of all devices.
      backend: As in `softmax`.
      return_entropy: Returns the pair of this and `entropy`, from the same pass.
    """
    static = _static("log_prob", axis, softcap, axis_name, backend)
    arrays = _arrays("logits", logits, where, temperature)
    return _log_prob(static, bool(return_entropy), False, *arrays, host_labels(labels)[0])


def difference_and_entropy(
    logits: jax.Array, labels: jax.Array, where: Any, temperature: Any = 1.0, **settings: Any
) -> tuple[jax.Array, jax.Array]:
    """`log_prob` with the entropy, for code that writes `logit - logsumexp`: -inf beside a +inf."""
    arrays = _arrays("logits", logits, where, temperature)
    return _log_prob(_static("log_prob", **settings), True, True, *arrays, labels)


def entropy(
    logits: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    axis_name: AxisName = None,
    backend: str | None = None,
) -> jax.Array:
    """`-sum(p * log p)` for each row, in float32, with `p` and the arguments as in `log_prob`."""
    static = _static("entropy", axis, softcap, axis_name, backend)
    return _entropy(static, *_arrays("logits", logits, where, temperature))


def kl_divergence(
    p_logits: ArrayLike,
    q_logits: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    axis_name: AxisName = None,
    backend: str | None = None,
) -> jax.Array:
    """`sum(p * (log p - log q))` for each row, in float32. In distillation, `p` is the teacher.

    The two inputs have one shape, and may differ in dtype. The other arguments are those of
    `log_prob`, and apply to both. `p = 0` adds 0, and `q = 0` under `p > 0` gives +inf.
    """
    static = _static("kl_divergence", axis, softcap, axis_name, backend)
    arrays = _arrays("p_logits", p_logits, where, temperature)
    return _kl_divergence(static, *arrays, arguments.as_array("q_logits", q_logits))


def soft_cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    axis_name: AxisName = None,
    backend: str | None = None,
) -> jax.Array:
    """`-sum(targets * log p)` for each row, in float32, with `p` and the rest as in `log_prob`.

    `targets` has the shape of `logits`, and need not sum to 1. A target of 0 adds 0, even where
    `p` is 0, and so does that of a masked class.
    """
    static = _static("soft_cross_entropy", axis, softcap, axis_name, backend)
    arrays = _arrays("logits", logits, where, temperature)
    return _soft_cross_entropy(static, *arrays, arguments.as_array("targets", targets))


class _Static(NamedTuple):
    axis: tuple[int, ...] | None
    softcap: float
    axis_names: tuple[Hashable, ...]
    backend: str


def _static(
    function: str, axis: Axis, softcap: float | None, axis_name: AxisName, backend: str | None
) -> _Static:
    return _Static(
        arguments.static_axis(axis),
        arguments.check_softcap(softcap),
        arguments.static_axis_names(axis_name),
        requested_backend(backend, function, has_ascend_kernel=False),
    )


def _arrays(name: str, logits: Any, where: Any, temperature: Any) -> tuple[Any, Any, Any]:
    logits, where = arguments.as_array(name, logits), arguments.optional_array("where", where)
    return logits, where, checked_temperature(temperature)


def checked_temperature(temperature: Any) -> Any:
    """None for a plain 1. A traced one cannot be checked here, and spoils its row instead."""
    if type(temperature) in (int, float) and temperature == 1:
        return None
    if isinstance(temperature, Rate):
        return temperature
    temperature = arguments.as_array("temperature", temperature)
    if jnp.iscomplexobj(temperature):
        raise TypeError("temperature must be real, not complex")
    is_traced = isinstance(temperature, jax.core.Tracer)
    if not is_traced and getattr(temperature, "is_fully_addressable", True):
        values = np.asarray(temperature).astype(np.float64)
        if (bad := values[~((values >= _COLDEST) & (values <= _HOTTEST))]).size:
            raise ValueError(f"temperature must be positive and finite in float32, not {bad[0]}")
    return temperature


class _Checked(NamedTuple):
    setting: Setting
    options: Options
    logits: jax.Array
    rate: jax.Array | None  # 1 / temperature.
    is_valid: jax.Array | None

    def result(self, result: jax.Array, is_valid: jax.Array | None = None) -> jax.Array:
        if (is_valid := both(self.is_valid, is_valid)) is not None:
            result = nan_unless(is_valid, result)
        return result.squeeze(self.setting.axes)


def _rows(
    static: _Static, logits: jax.Array, where: Any, temperature: Any, *dtypes: Any
) -> _Checked:
    logits, options = arguments.row_options(logits, where)
    axes = arguments.canonical_axes(static.axis, logits.ndim)
    setting = arguments.setting(static.backend, axes, static.axis_names, static.softcap)
    if temperature is None:
        return _Checked(setting, options, logits, None, None)
    is_rate = isinstance(temperature, Rate)
    temperature = jnp.asarray(temperature.value if is_rate else temperature)
    temperature = temperature.astype(arithmetic_dtype(logits.dtype, *dtypes))
    temperature = arguments.row_setting("temperature", temperature, logits.shape, axes)
    if is_rate:
        sign = jnp.where(temperature < 0, -1, 1).astype(temperature.dtype)
        is_valid = sign * temperature <= _HOTTEST
        rate = jnp.where(is_valid, sign * temperature, 1)
        rate += jnp.where(rate < _COLDEST, _COLDEST, 0)  # A maximum would lose the gradient at 0.
        return _Checked(setting, options._replace(scale=sign), logits, rate, is_valid)
    is_valid = (temperature >= _COLDEST) & (temperature <= _HOTTEST)
    return _Checked(setting, options, logits, 1 / jnp.where(is_valid, temperature, 1), is_valid)


def _real(name: str, array: Any) -> jax.Array:
    array = arguments.as_inexact(array)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real, not {array.dtype}")
    return array


def _paired(
    static: _Static, names: tuple[str, str], first: Any, second: Any, where: Any, temperature: Any
) -> tuple[_Checked, jax.Array]:
    first, second = _real(names[0], first), _real(names[1], second)
    if first.shape != second.shape:
        raise ValueError(
            f"{names[1]} must have the shape of {names[0]}, {first.shape}, not {second.shape}"
        )
    rows = _rows(static, first, where, temperature, second.dtype)
    return rows, arguments.broadcast_against(second, logits=rows.logits)


@functools.partial(typed.jit, static=3)
def _log_prob(
    static: _Static,
    with_entropy: bool,
    is_difference: bool,
    logits: Any,
    where: Any,
    temperature: Any,
    labels: Any,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    rows = _rows(static, _real("logits", logits), where, temperature)
    classes = labelled(rows.logits, rows.options, labels, static.axis, static.axis_names)
    rate, is_valid = jax.tree.map(classes.merged.merge, (rows.rate, rows.is_valid))
    rows = _Checked(
        rows.setting.but(axes=(classes.axis,)), classes.options, classes.logits, rate, is_valid
    )
    found = EntropyFunction(
        setting=rows.setting,
        options=rows.options,
        logits=rows.logits,
        labels=classes.local_labels,
        rate=rows.rate,
    )(with_entropy, is_difference)
    result = rows.result(found.log_prob, classes.is_valid)
    return (result, rows.result(found.entropy)) if with_entropy else result


@typed.jit
def _entropy(static: _Static, logits: Any, where: Any, temperature: Any) -> jax.Array:
    rows = _rows(static, _real("logits", logits), where, temperature)
    function = EntropyFunction(
        setting=rows.setting, options=rows.options, logits=rows.logits, rate=rows.rate
    )
    return rows.result(function(True, False).entropy)


@typed.jit
def _kl_divergence(static: _Static, p: Any, where: Any, temperature: Any, q: Any) -> jax.Array:
    rows, q = _paired(static, ("p_logits", "q_logits"), p, q, where, temperature)
    function = KlFunction(
        setting=rows.setting,
        options=rows.options,
        logits=rows.logits,
        other_logits=q,
        rate=rows.rate,
    )
    return rows.result(function())


@typed.jit
def _soft_cross_entropy(
    static: _Static, logits: Any, where: Any, temperature: Any, targets: Any
) -> jax.Array:
    rows, targets = _paired(static, ("logits", "targets"), logits, targets, where, temperature)
    function = SoftTargetsFunction(
        setting=rows.setting,
        options=rows.options,
        logits=rows.logits,
        targets=targets,
        rate=rows.rate,
    )
    return rows.result(function())
