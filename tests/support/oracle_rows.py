"""What the oracle's functions share: the options, the masks, and the way back through both."""

import numpy as np

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_LEAST_EXPONENT = -104  # Below it, float32's exponential is 0.


def float64(array):
    return np.asarray(array).astype(np.float64)


def only(condition, values, otherwise=0.0):
    """`np.where`, which makes no copy in the usual case that everything is kept."""
    if np.shape(condition) == np.shape(values) and np.all(condition):
        return np.asarray(values)
    return np.where(condition, values, otherwise)


def _times(array, factor):
    return array if np.ndim(factor) == 0 and factor == 1 else array * factor


def kept_product(weight, term):
    """A weight of 0 adds 0, whatever it weighs."""
    return np.where(weight == 0, 0, weight * term)


def root_sum_square(array, axis, **options):
    return np.sqrt(np.sum(array**2, axis, **options))


def uncancelled_sum(array, axis, **options):
    """The size of a sum, or what it would typically be had its terms not happened to cancel."""
    size = np.abs(np.sum(array, axis, **options))
    return np.maximum(size, root_sum_square(array, axis, **options))


class Rows:
    """The logits after the options, and what each row's entries add up to."""

    # What a gradient may lose where float32 flushes a probability that had a large factor.
    gradient_floor = 1e6 * float(np.finfo(np.float32).tiny)

    def __init__(self, x, axis=-1, *, scale=None, softcap=None, bias=None, **others):
        fill, sink, temperature = (others.pop(key, None) for key in ("fill", "sink", "temperature"))
        self.axis = axis
        self.operands = {"x": x, "scale": scale, "bias": bias, "temperature": temperature}
        self.x = float64(x)
        self.scale = 1.0 if scale is None else float64(scale)
        self.temperature = 1.0 if temperature is None else float64(temperature)
        logits, self.cap_slope = _times(self.x, self.scale), 1.0
        if np.asarray(x).itemsize < 8:
            logits = np.where(np.abs(logits) > _FLOAT32_MAX, logits * np.inf, logits)
        if softcap is not None:
            ratio = logits / softcap
            logits, self.cap_slope = softcap * np.tanh(ratio), np.cosh(ratio) ** -2
        self.sizes = 0.0 if scale is None and softcap is None and bias is None else np.abs(logits)
        if bias is not None:
            logits, self.sizes = logits + float64(bias), self.sizes + np.abs(float64(bias))
        logits, self.keep = _masks(logits, axis, **others)
        self.reach = self.counts = self.keep  # Which entries have a gradient, and which a result.
        if fill is not None:
            logits, self.counts = np.where(self.keep, logits, fill), np.ones_like(self.keep)

        peak = np.max(logits, axis, keepdims=True, where=self.counts, initial=-np.inf)
        self.row_shape, self.sink = peak.shape, sink
        self.width = logits.size // max(peak.size, 1)
        extra = -np.inf if sink is None else self.per_row(float64(sink))
        peak = np.maximum(peak, extra)
        shift = np.where(np.isfinite(peak), peak, 0)
        self.shifted, extra = (logits - shift) / self.temperature, extra - shift
        # Apart from the top entries, or even float64 would lose a confident row's digits.
        ties = self.sum(self.shifted == 0) + (extra == 0)
        rest = self.sum(np.where(self.shifted == 0, 0, np.exp(self.shifted)))
        self.log_sum = np.log1p(rest + np.where(extra == 0, 0, np.exp(extra)) + (ties - 1))
        self.lse = shift + self.log_sum
        log_sum = np.where(np.isfinite(peak), self.log_sum, np.nan)
        self.log_p = only(self.counts, self.shifted - log_sum, -np.inf)
        self.p = np.exp(self.log_p)
        self.sink_share = np.where(extra == -np.inf, 0, np.exp(extra - log_sum))

    def kept(self, values):
        return only(self.counts, values)

    def sum(self, values, add=np.sum):
        return add(self.kept(values), self.axis, keepdims=True)

    def per_row(self, values):
        """Gives an array with one value a row the shape of the rows' sums."""
        values = np.asarray(values)
        if values.ndim < len(self.row_shape):
            values = np.broadcast_to(values, self._batch_shape())
        return values.reshape(self.row_shape)

    def largest_logit(self):
        """In each row, of those that the options compute and that have any weight."""
        matters = self.keep & (self.shifted > _LEAST_EXPONENT)
        sizes = np.broadcast_to(self.sizes / self.temperature, matters.shape)
        return np.max(sizes, self.axis, keepdims=True, where=matters, initial=0)

    def cotangent(self, cotangent):
        return float64(cotangent)

    def second_gradients(self, cotangent, join, add):
        return {}

    def pull_back(self, d_logits, add, d_sink=None):
        """From the logits' cotangent to each operand's, summing over broadcast axes by `add`."""
        d_capped = _times(d_logits, 1 / self.temperature)
        d_scaled = _times(d_capped, self.cap_slope)
        full = {
            "x": lambda: _times(d_scaled, self.scale),
            "scale": lambda: d_scaled * _finite_or_zero(self.x),
            "bias": lambda: d_logits,
            "temperature": lambda: -d_capped * _finite_or_zero(self.shifted),
        }
        found = {
            name: _unbroadcast(only(self.reach, full[name]()), np.shape(operand), add)
            for name, operand in self.operands.items()
            if operand is not None
        }
        if self.sink is not None:
            d_sink = d_sink.reshape(self._batch_shape())
            found["sink"] = _unbroadcast(d_sink, np.shape(self.sink), add)
        return found

    def _batch_shape(self):
        return np.squeeze(np.empty(self.row_shape), self.axis).shape


def _masks(logits, axis, where=None, causal=False, lengths=None, window=None, query_offset=0):
    where = np.ones(np.shape(logits), bool) if where is None else np.asarray(where)
    logits, keep = np.broadcast_arrays(logits, where)
    if causal or window is not None:
        queries, keys = keep.shape[-2:]
        offset = np.asarray(query_offset).astype(np.int64)[..., None, None]
        ahead = np.arange(keys) - (np.arange(queries)[:, None] + offset)
        if causal:
            keep = keep & (ahead <= 0)
        if window is not None:
            left, right = np.broadcast_to(window, 2)
            keep = keep & (-left <= ahead) & (ahead <= right)
    if lengths is not None:
        keep = np.moveaxis(keep, axis, -1)
        keep = keep & (np.arange(keep.shape[-1]) < np.asarray(lengths)[..., None])
        keep = np.moveaxis(keep, -1, axis)
    return logits, keep


def _finite_or_zero(values):
    return np.where(np.isfinite(values), values, 0)


def _unbroadcast(array, shape, add):
    padded = (1,) * (array.ndim - len(shape)) + shape
    return add(array, tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)
