"""The functions and their gradients in NumPy float64, sharing no code with the library.

Each takes the stored inputs, in any dtype, and the keywords of the function that it checks.
"""

import numpy as np

_quietly = np.errstate(all="ignore")


def _float64(array):
    return np.asarray(array).astype(np.float64)


class _Rows:
    """The logits after the options, and what each row's kept entries add up to."""

    def __init__(
        self,
        x,
        axis=-1,
        where=None,
        scale=None,
        softcap=None,
        bias=None,
        causal=False,
        lengths=None,
    ):
        self.axis, self.operands = axis, {"x": x, "scale": scale, "bias": bias}
        self.x = _float64(x)
        self.scale = 1.0 if scale is None else _float64(scale)
        logits, self.cap_slope = self.x * self.scale, 1.0
        if softcap is not None:
            logits, self.cap_slope = (
                softcap * np.tanh(logits / softcap),
                np.cosh(logits / softcap) ** -2,
            )
        if bias is not None:
            logits = logits + _float64(bias)
        self.logits, keep = np.broadcast_arrays(
            logits, True if where is None else np.asarray(where)
        )
        if causal:
            keep = keep & np.tri(*keep.shape[-2:], dtype=bool)
        if lengths is not None:
            keep = np.moveaxis(keep, axis, -1)
            keep = keep & (np.arange(keep.shape[-1]) < np.asarray(lengths)[..., None])
            keep = np.moveaxis(keep, -1, axis)
        self.keep = keep

        peak = np.max(self.logits, axis, keepdims=True, where=keep, initial=-np.inf)
        shift = np.where(np.isfinite(peak), peak, 0)
        self.shifted = self.logits - shift
        self.log_sum = np.log(self.sum(np.exp(self.shifted)))
        self.lse = shift + self.log_sum
        log_p = np.where(np.isfinite(peak), self.shifted - self.log_sum, np.nan)
        self.log_probabilities = np.where(keep, log_p, -np.inf)
        self.probabilities = np.exp(self.log_probabilities)

    def kept(self, values):
        return np.where(self.keep, values, 0.0)

    def sum(self, values, add=np.sum):
        return add(self.kept(values), self.axis, keepdims=True)

    def per_row(self, values):
        """Gives an array with one value a row the shape of the rows' sums."""
        values = np.asarray(values)
        if values.ndim < self.lse.ndim:
            values = np.broadcast_to(values, np.squeeze(self.lse, self.axis).shape)
        return values.reshape(self.lse.shape)

    def pull_back(self, d_logits, add):
        """From the logits' cotangent to each operand's, summing over broadcast axes by `add`."""
        d_scaled = d_logits * self.cap_slope
        full = {"x": d_scaled * self.scale, "scale": d_scaled * self.x, "bias": d_logits}
        return {
            name: _unbroadcast(self.kept(full[name]), np.shape(operand), add)
            for name, operand in self.operands.items()
            if operand is not None
        }


class _Loss(_Rows):
    def __init__(
        self, logits, labels, ignore_index=None, label_smoothing=0.0, z_loss=0.0, **options
    ):
        where, counted = options.pop("where", None), True
        rows = np.delete(np.shape(logits), options.get("axis", -1))
        has_their_rank = where is not None and np.ndim(where) == len(rows)
        if has_their_rank and np.all((np.shape(where) == rows) | np.equal(np.shape(where), 1)):
            where, counted = None, where  # As in optax, it masks examples and not classes.
        super().__init__(logits, where=where, **options)
        self.smoothing, self.z_loss = label_smoothing, z_loss
        labels = self.per_row(labels).astype(np.int64)
        axes = np.atleast_1d(self.axis) % self.keep.ndim
        sizes = [self.keep.shape[axis] for axis in axes]
        classes = np.ravel_multi_index(tuple(np.indices(self.keep.shape)[axes]), sizes)
        self.is_label = classes == labels
        self.valid = (labels >= 0) & (labels < np.prod(sizes))
        self.count = self.sum(1.0)
        self.ignored = (self.count == 0) & self.valid | (labels == ignore_index)
        self.ignored |= ~self.per_row(counted)

    def terms(self):
        """What the loss adds up. A term of weight 0 is left out, since 0 * inf is NaN."""
        # The shift cancels from the first three, where at 1e38 it would swamp even float64.
        picked = np.sum(self.shifted, self.axis, keepdims=True, where=self.is_label)
        weighted = [
            (1.0, np.where(self.valid, self.log_sum, np.nan)),
            (self.smoothing - 1, picked),
            (-self.smoothing, self.sum(self.shifted) / self.count),
            (self.z_loss, self.lse**2),
        ]
        return [np.where(self.ignored, 0, weight * term) for weight, term in weighted if weight]


def _root_sum_square(array, axis, **options):
    return np.sqrt(np.sum(array**2, axis, **options))


def _uncancelled_sum(array, axis, **options):
    """The size of a sum, or what it would typically be had its terms not happened to cancel."""
    size = np.abs(np.sum(array, axis, **options))
    return np.maximum(size, _root_sum_square(array, axis, **options))


def _unbroadcast(array, shape, add):
    padded = (1,) * (array.ndim - len(shape)) + shape
    return add(array, tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)


@_quietly
def softmax(x, axis=-1, where=None, **options):
    return _Rows(x, axis, where, **options).probabilities


@_quietly
def log_softmax(x, axis=-1, where=None, **options):
    return _Rows(x, axis, where, **options).log_probabilities


@_quietly
def logsumexp(a, axis=None, *, keepdims=False, where=None):
    lse = _Rows(a, axis, where).lse
    return lse if keepdims else np.squeeze(lse, axis)


@_quietly
def cross_entropy(logits, labels, axis=-1, where=None, **options):
    return np.squeeze(sum(_Loss(logits, labels, axis=axis, where=where, **options).terms()), axis)


# Each of these gives the rows, and the terms that add up to the cotangent of their logits.
# `add` sums along a row.


def _softmax_terms(x, cotangent, add, **options):
    rows = _Rows(x, **options)
    p = rows.probabilities
    return rows, [p * cotangent, -p * rows.sum(p * cotangent, add)]


def _log_softmax_terms(x, cotangent, add, **options):
    rows = _Rows(x, **options)
    return rows, [cotangent, -rows.probabilities * rows.sum(cotangent, add)]


def _logsumexp_terms(a, cotangent, _, axis=None, keepdims=False, where=None):
    rows = _Rows(a, axis, where)
    return rows, [rows.probabilities * rows.per_row(cotangent)]


def _cross_entropy_terms(logits, cotangent, _, **options):
    loss = _Loss(logits, **options)
    cotangent = np.where(loss.valid, loss.per_row(cotangent), np.nan)
    terms = [loss.probabilities, -loss.smoothing / loss.count]
    if loss.z_loss:
        terms.append(2 * loss.z_loss * loss.lse * loss.probabilities)
    terms = [*map(loss.kept, terms), (loss.smoothing - 1) * loss.is_label]
    loss.keep = (loss.keep | loss.is_label) & ~loss.ignored
    return loss, [cotangent * term for term in terms]


_TERMS = {
    "softmax": _softmax_terms,
    "log_softmax": _log_softmax_terms,
    "logsumexp": _logsumexp_terms,
    "cross_entropy": _cross_entropy_terms,
}


@_quietly
def gradients(name, x, cotangent, **options):
    """The pullback of the function `name`: a dict with "x", and "scale" and "bias" if given."""
    rows, terms = _TERMS[name](x, _float64(cotangent), np.sum, **options)
    return rows.pull_back(sum(terms), np.sum)


@_quietly
def gradient_terms(name, x, cotangent, **options):
    """Like `gradients`, but the sizes of the terms before they cancel, as rounding sees them."""
    rows, terms = _TERMS[name](x, _float64(cotangent), _uncancelled_sum, **options)
    # A saturated cap's slope, 1 - tanh**2, cancels too: float32 knows it only to 0.02 * 2e-5.
    rows.cap_slope = np.maximum(rows.cap_slope, 0.02)
    return rows.pull_back(sum(map(np.abs, terms)), _root_sum_square)
