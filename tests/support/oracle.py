"""The functions and their gradients in NumPy float64, sharing no code with the library.

Each takes the stored inputs, in any dtype, and the keywords of the function that it checks.
"""

from typing import NamedTuple

import numpy as np

from support.oracle_rows import Rows, float64, kept_product, root_sum_square, uncancelled_sum

_quietly = np.errstate(all="ignore")

# A class for each function. `terms` lists what adds up to the cotangent of the logits, with `add`
# to sum along a row. Terms that the library keeps apart from each other are listed apart.


class _Softmax(Rows):
    def value(self):
        return self.p

    def terms(self, cotangent, add):
        return [self.p * cotangent, -self.p * self.sum(self.p * cotangent, add)]

    def sink_term(self, cotangent, add):
        return -self.sink_share * self.sum(self.p * cotangent, add)

    def stored_terms(self, cotangent, tiny):
        """The backward pass starts from rounded probabilities."""
        p = np.where(self.p > 0, np.maximum(self.p, tiny), 0)
        mean = self.sum(self.p * cotangent)
        distance = np.abs(cotangent - mean)
        spread = self.sum(p * distance) + self.sink_share * np.abs(mean)
        return p * (distance + spread), self.sink_share * (np.abs(mean) + spread)


class _LogSoftmax(Rows):
    def value(self):
        return self.log_p

    def terms(self, cotangent, add):
        return [cotangent, -self.p * self.sum(cotangent, add)]

    def sink_term(self, cotangent, add):
        return -self.sink_share * self.sum(cotangent, add)


class _PerRow(Rows):
    """A function with one result a row."""

    is_ignored = False

    def value(self):
        return np.squeeze(np.where(self.is_ignored, 0, self.result()), self.axis)

    def cotangent(self, cotangent):
        cotangent = self.per_row(float64(cotangent))
        self.reach = self.reach & (cotangent != 0) & ~np.asarray(self.is_ignored)
        return cotangent

    def locate(self, labels):
        labels = self.per_row(labels).astype(np.int64)
        axes = np.atleast_1d(self.axis) % self.keep.ndim
        sizes = [self.keep.shape[axis] for axis in axes]
        classes = np.ravel_multi_index(tuple(np.indices(self.keep.shape)[axes]), sizes)
        self.is_label = classes == labels
        self.is_valid = (labels >= 0) & (labels < np.prod(sizes))
        return labels

    def at_label(self, values):
        return np.sum(values, self.axis, keepdims=True, where=self.is_label)

    def label_less_p(self):
        """The gradient of the label's log-probability, in which nothing cancels."""
        others = np.where(self.is_label, 0, self.p)
        return np.where(self.is_label, self.sum(others), -others)


class _Logsumexp(_PerRow):
    def __init__(self, a, axis=None, keepdims=False, **options):
        super().__init__(a, axis, **options)
        self.keepdims = keepdims

    def value(self):
        return self.lse if self.keepdims else np.squeeze(self.lse, self.axis)

    def terms(self, cotangent, add):
        return [self.p * cotangent]


class _CrossEntropy(_PerRow):
    def __init__(self, x, labels, ignore_index=None, label_smoothing=0.0, z_loss=0.0, **options):
        where, counted = options.pop("where", None), True
        rows = np.delete(np.shape(x), options.get("axis", -1))
        has_their_rank = where is not None and np.ndim(where) == len(rows)
        if has_their_rank and np.all((np.shape(where) == rows) | np.equal(np.shape(where), 1)):
            where, counted = None, where  # As in optax, it masks examples and not classes.
        super().__init__(x, where=where, **options)
        self.smoothing, self.z_loss, self.count = label_smoothing, z_loss, self.sum(1.0)
        is_ignored = self.locate(labels) == ignore_index
        self.is_ignored = is_ignored | (self.count == 0) | ~self.per_row(counted)
        is_masked = self.is_valid & ~self.at_label(self.keep).astype(bool)
        self.is_impossible = is_masked & (label_smoothing != 1)
        self.reach = self.keep & ~self.is_impossible

    def result(self):
        """A term of weight 0 is left out, since 0 * inf is NaN."""
        # The shift cancels from the first three, where at 1e38 it would swamp even float64.
        weighted = [
            (1.0, np.where(self.is_valid, self.log_sum, np.nan)),
            (self.smoothing - 1, self.at_label(self.shifted)),
            (-self.smoothing, self.sum(self.shifted) / self.count),
            (self.z_loss, self.lse**2),
        ]
        loss = sum(weight * term for weight, term in weighted if weight)
        is_spoilt = self.sum(~(self.shifted < np.inf)) > 0
        return np.where(self.is_impossible, np.where(is_spoilt, np.nan, np.inf), loss)

    def terms(self, cotangent, add):
        terms = [self.smoothing * self.p, -self.smoothing / self.count]
        if self.z_loss:
            terms.append(2 * self.z_loss * self.lse * self.p)
        terms = [*map(self.kept, terms), (self.smoothing - 1) * self.label_less_p()]
        return [np.where(self.is_valid, cotangent, np.nan) * term for term in terms]


class _Distribution(_PerRow):
    def __init__(self, x, **options):
        super().__init__(x, **options)
        self.is_empty = self.log_sum == -np.inf
        self.is_spoilt = self.sum(~(self.shifted < np.inf)) > 0  # By a kept NaN or +inf.
        self.log_p = np.where(self.is_empty, -np.inf, self.log_p)
        self.p = np.exp(self.log_p)


class _Entropy(_Distribution):
    def result(self):
        return -self.sum(kept_product(self.p, self.log_p))

    def terms(self, cotangent, add):
        return [-cotangent * kept_product(self.p, t) for t in (self.log_p, self.result())]


class _LogProb(_Distribution):
    def __init__(self, x, labels, **options):
        super().__init__(x, **options)
        self.locate(labels)
        self.is_defined = self.is_valid & ~self.is_spoilt

    def result(self):
        return np.where(self.is_defined, self.at_label(self.log_p), np.nan)

    def terms(self, cotangent, add):
        is_constant = self.result() == -np.inf
        slope = np.where(is_constant, 0, self.label_less_p())
        return [np.where(self.is_defined, cotangent, np.nan) * slope]


class _KlDivergence(_Distribution):
    gradient_floor = 1e-22  # Its sum is scaled down against overflow, so it flushes sooner.

    def __init__(self, x, q_logits, **options):
        super().__init__(x, **options)
        self.other, self.is_ignored = _Distribution(q_logits, **options), self.is_empty
        # A probability that float32 flushes counts as 0, which shows only against a q of about 0.
        self.may_flush = self.shifted < -87.3
        self.weight = np.where(self.may_flush & (self.other.log_p < -1e30), 0, self.p)

    def result(self):
        return self.sum(kept_product(self.weight, self.log_p - self.other.log_p))

    def terms(self, cotangent, add):
        gaps = (self.log_p, -self.other.log_p)
        means = [-self.sum(kept_product(self.weight, gap), add) for gap in gaps]
        cotangent = np.where(np.isfinite(self.result()), cotangent, np.nan)
        return [cotangent * kept_product(self.weight, term) for term in (*gaps, *means)]

    def second_gradients(self, cotangent, join, add):
        self.other.reach = self.reach
        found = self.other.pull_back(join([cotangent * self.other.p, -cotangent * self.p]), add)
        return {"q_logits": found.pop("x")} | found


class _SoftCrossEntropy(_Distribution):
    def __init__(self, x, targets, **options):
        super().__init__(x, **options)
        self.targets = self.kept(float64(targets))

    def result(self):
        loss = -self.sum(kept_product(self.targets, self.log_p))
        return np.where(self.is_spoilt, np.nan, loss)

    def has_infinite_term(self):
        """In float32, where a logit that is far enough below the maximum has a log_p of -inf."""
        is_too_far = self.shifted * self.temperature < -float(np.finfo(np.float32).max)
        return self.sum(is_too_far & (self.targets != 0)) > 0

    def terms(self, cotangent, add):
        return [cotangent * self.p * self.sum(self.targets, add), -cotangent * self.targets]

    def second_gradients(self, cotangent, join, add):
        is_a_term = self.reach & ((self.targets != 0) | (self.log_p != -np.inf))
        return {"targets": join([np.where(is_a_term, -cotangent * self.log_p, 0)])}


_FUNCTIONS = {
    "softmax": _Softmax,
    "log_softmax": _LogSoftmax,
    "logsumexp": _Logsumexp,
    "cross_entropy": _CrossEntropy,
    "log_prob": _LogProb,
    "entropy": _Entropy,
    "kl_divergence": _KlDivergence,
    "soft_cross_entropy": _SoftCrossEntropy,
}


class Sizes(NamedTuple):
    """For each operand, the size of what its gradient is made of, before anything cancels."""

    typical: dict  # Sums count by their root sum square.
    most: dict  # They count in full.
    stored: dict  # The part that passes through the result's dtype, counted in full.


class Call:
    """One call of the function `name`."""

    @_quietly
    def __init__(self, name, x, **options):
        self.rows = _FUNCTIONS[name](x, **options)
        self.value = self.rows.value()

    @_quietly
    def gradients(self, cotangent):
        """A dict with "x", and each other operand that has a gradient."""
        return self._pull_back(cotangent, sum, np.sum, np.sum)

    @_quietly
    def sizes(self, cotangent, tiny=0.0):
        """`tiny` is the least normal number of the result's dtype."""
        rows = self.rows
        most = self._pull_back(cotangent, _sum_of_sizes, _absolute_sum, _absolute_sum)
        typical = self._pull_back(cotangent, _sum_of_sizes, uncancelled_sum, root_sum_square)
        if isinstance(rows, _Softmax):
            entries, sink = rows.stored_terms(rows.cotangent(cotangent), tiny)
            stored = rows.pull_back(entries, _absolute_sum, sink)
        else:
            stored = self._pull_back(cotangent, sum, np.sum, _absolute_sum)
        return Sizes(*({k: np.abs(v) for k, v in s.items()} for s in (typical, most, stored)))

    def _pull_back(self, cotangent, join, along_row, across_rows):
        rows = self.rows
        cotangent = rows.cotangent(cotangent)
        sink = None if rows.sink is None else rows.sink_term(cotangent, along_row)
        found = rows.pull_back(join(rows.terms(cotangent, along_row)), across_rows, sink)
        for key, gradient in rows.second_gradients(cotangent, join, across_rows).items():
            found[key] = found.get(key, 0) + gradient
        return found


def _sum_of_sizes(terms):
    return sum(map(np.abs, terms))


def _absolute_sum(array, axis, **options):
    return np.sum(np.abs(array), axis, **options)


def softmax(x, axis=-1, where=None, **options):
    return Call("softmax", x, axis=axis, where=where, **options).value


def log_softmax(x, axis=-1, where=None, **options):
    return Call("log_softmax", x, axis=axis, where=where, **options).value


def logsumexp(a, axis=None, **options):
    return Call("logsumexp", a, axis=axis, **options).value


def cross_entropy(logits, labels, axis=-1, where=None, **options):
    return Call("cross_entropy", logits, labels=labels, axis=axis, where=where, **options).value


def log_prob(logits, labels, **options):
    return Call("log_prob", logits, labels=labels, **options).value


def entropy(logits, **options):
    return Call("entropy", logits, **options).value


def kl_divergence(p_logits, q_logits, **options):
    return Call("kl_divergence", p_logits, q_logits=q_logits, **options).value


def soft_cross_entropy(logits, targets, **options):
    return Call("soft_cross_entropy", logits, targets=targets, **options).value


def gradients(name, x, cotangent, **options):
    return Call(name, x, **options).gradients(cotangent)


def gradient_terms(name, x, cotangent, **options):
    """Like `gradients`, but the typical sizes of the terms before they cancel."""
    return Call(name, x, **options).sizes(cotangent).typical
