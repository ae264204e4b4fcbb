"""The Triton kernels: two schedules, each of which runs the four ops.

`values`, `cotangent`, `where` and `out` point to [rows, width] arrays with adjacent columns. An
absent operand is None. Tiles are [ROWS, COLUMNS] in float32, and a row's statistics are [ROWS, 1].
"""

import triton
import triton.language as tl

from jax_softmax.ascend._diagnostics import interpreting
from jax_softmax.ascend._tiles import Op

SOFTMAX = tl.constexpr(Op.SOFTMAX.value)
LOG_SOFTMAX = tl.constexpr(Op.LOG_SOFTMAX.value)
SOFTMAX_GRAD = tl.constexpr(Op.SOFTMAX_GRAD.value)
LOG_SOFTMAX_GRAD = tl.constexpr(Op.LOG_SOFTMAX_GRAD.value)

FLOAT_MAX = tl.constexpr(3.4028234663852886e38)

# Triton would compile another kernel for each size that is 1 or a multiple of 16. With one kernel
# for all sizes, those that the tests prove to fit are the ones that run.
_SIZES = ["rows", "width", "out_stride", "values_stride", "cotangent_stride", "where_stride"]


@triton.jit
def _pointers(array, stride, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    stride = tl.cast(stride, tl.int64)
    corner = array + (row * stride + column)
    return corner + (tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def _inside(rows_left, columns_left, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    # Ascend turns a mask of this form into the extent of a copy, with no comparison at run time.
    rows = tl.minimum(rows_left, ROWS).to(tl.int32)
    columns = tl.minimum(columns_left, COLUMNS).to(tl.int32)
    return (tl.arange(0, ROWS)[:, None] < rows) & (tl.arange(0, COLUMNS)[None, :] < columns)


@triton.jit
def _load_entries(
    values,
    cotangent,
    where,
    values_stride,
    cotangent_stride,
    where_stride,
    row,
    column,
    inside,
    OP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A tile's values, cotangents and mask. Padding and masked entries add nothing to any sum."""
    NOTHING: tl.constexpr = 0.0 if OP == SOFTMAX_GRAD else float("-inf")
    at = _pointers(values, values_stride, row, column, ROWS, COLUMNS)
    value = tl.load(at, mask=inside, other=NOTHING).to(tl.float32)
    if cotangent is None:
        grad = 0.0
    else:
        at = _pointers(cotangent, cotangent_stride, row, column, ROWS, COLUMNS)
        grad = tl.load(at, mask=inside, other=0.0).to(tl.float32)
    if where is None:
        keep = True
    else:
        at = _pointers(where, where_stride, row, column, ROWS, COLUMNS)
        # Ascend compares integers one at a time, and floats as vectors.
        keep = tl.load(at, mask=inside, other=0).to(tl.float16) > 0
        value = tl.where(keep, value, NOTHING)
        if cotangent is not None:
            grad = tl.where(keep, grad, 0.0)
    return value, grad, keep


@triton.jit
def _row_max(value):
    return tl.max(value, 1)


if interpreting() and hasattr(tl.standard, "_elementwise_max"):
    # Triton-Ascend 3.2.0's interpreter runs tl.max an entry at a time, and this in one NumPy call.
    @triton.jit
    def _row_max(value):
        return tl.reduce(value, 1, tl.standard._elementwise_max)


@triton.jit
def _finite_max(value):
    """Clamped, so that no shift computes inf - inf. The special cases then show in the sum."""
    return tl.minimum(tl.maximum(_row_max(value)[:, None], -FLOAT_MAX), FLOAT_MAX)


@triton.jit
def _sums(value, grad, peak, OP: tl.constexpr):
    """A tile's mass, the plain sum that a backward pass needs, and its count of ties at the peak.

    The mass is the sum of exp(value - peak), or of the probabilities in softmax's gradient.
    log_softmax's gradient counts its terms' whole parts as ties, so that 1 - p keeps its digits.
    """
    total = 0.0
    ties = 0.0
    if OP == SOFTMAX_GRAD:
        mass = tl.sum(value, 1)[:, None]
        total = tl.sum(value * grad, 1)[:, None]
    elif OP == LOG_SOFTMAX_GRAD:
        total = tl.sum(grad, 1)[:, None]
        weight = tl.exp(value - peak)
        whole = tl.floor(weight)  # A comparison with the peak would overflow the Unified Buffer.
        ties = tl.sum(whole, 1)[:, None]
        mass = tl.sum(weight - whole, 1)[:, None]
    else:
        mass = tl.sum(tl.exp(value - peak), 1)[:, None]
    return mass, total, ties


@triton.jit
def _finish(value, grad, keep, peak, mass, total, ties, OP: tl.constexpr):
    # A +inf makes the whole row NaN, as it does in jax.nn.
    normaliser = (mass + ties) + (mass - mass)
    if OP == SOFTMAX:
        result = tl.exp(value - peak) * (1 / normaliser)
    elif OP == LOG_SOFTMAX:
        result = (value - peak) - tl.log(normaliser)
    elif OP == SOFTMAX_GRAD:
        # Rounded probabilities do not sum to 1.
        result = value * (grad - total / tl.where(mass == 0, 1.0, mass))
    else:
        # This is grad - p * total, with the part that cancels at the peak taken first.
        whole = tl.maximum(ties, 1.0)
        cancelling = grad - tl.exp(value - peak) * (total / whole)
        result = cancelling * (whole / normaliser) + grad * ((mass + (ties - whole)) / normaliser)
    return tl.where(keep, result, float("-inf") if OP == LOG_SOFTMAX else 0.0)


@triton.jit(do_not_specialize=_SIZES)
def fused_rows(
    out,
    values,
    cotangent,
    where,
    rows: tl.int64,
    width: tl.int64,
    out_stride: tl.int64,
    values_stride: tl.int64,
    cotangent_stride: tl.int64,
    where_stride: tl.int64,
    OP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Reads and writes each row once. Needs width <= COLUMNS."""
    for row in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        inside = _inside(rows - row, width, ROWS, COLUMNS)
        value, grad, keep = _load_entries(
            values, cotangent, where, values_stride, cotangent_stride, where_stride,
            row, 0, inside, OP, ROWS, COLUMNS,
        )  # fmt: skip
        peak = _finite_max(value)
        mass, total, ties = _sums(value, grad, peak, OP)
        result = _finish(value, grad, keep, peak, mass, total, ties, OP)
        tl.store(_pointers(out, out_stride, row, 0, ROWS, COLUMNS), result, mask=inside)


@triton.jit
def _add_compensated(total, error, term):
    """Kahan's sum, whose rounding does not grow with the number of chunks."""
    term -= error
    joint = total + term
    return joint, (joint - total) - term


@triton.jit(do_not_specialize=_SIZES)
def chunked_rows(
    out,
    values,
    cotangent,
    where,
    rows: tl.int64,
    width: tl.int64,
    out_stride: tl.int64,
    values_stride: tl.int64,
    cotangent_stride: tl.int64,
    where_stride: tl.int64,
    OP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Summarises a row chunk by chunk with the online merge, then reads it again to finish it."""
    for row in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        peak = tl.full((ROWS, 1), -FLOAT_MAX, tl.float32)
        mass = tl.zeros((ROWS, 1), tl.float32)
        mass_error = tl.zeros((ROWS, 1), tl.float32)
        ties = tl.zeros((ROWS, 1), tl.float32)
        total = tl.zeros((ROWS, 1), tl.float32)
        for column in tl.range(0, width, COLUMNS):
            inside = _inside(rows - row, width - column, ROWS, COLUMNS)
            value, grad, keep = _load_entries(
                values, cotangent, where, values_stride, cotangent_stride, where_stride,
                row, column, inside, OP, ROWS, COLUMNS,
            )  # fmt: skip
            if OP != SOFTMAX_GRAD:
                chunk_peak = _finite_max(value)
                # The peak may lag by 1, so that a sum which is rescaled, and so rounded, shrinks.
                rises = chunk_peak - peak > 1
                next_peak = tl.where(rises, chunk_peak, peak)
                rescale = tl.exp(peak - next_peak)
                peak = next_peak
                mass = tl.where(rises, (mass + ties) * rescale, mass)
                mass_error *= rescale
                ties = tl.where(rises, 0.0, ties)
            chunk_mass, chunk_total, chunk_ties = _sums(value, grad, peak, OP)
            mass, mass_error = _add_compensated(mass, mass_error, chunk_mass)
            total += chunk_total
            ties += chunk_ties
        for column in tl.range(0, width, COLUMNS):
            inside = _inside(rows - row, width - column, ROWS, COLUMNS)
            value, grad, keep = _load_entries(
                values, cotangent, where, values_stride, cotangent_stride, where_stride,
                row, column, inside, OP, ROWS, COLUMNS,
            )  # fmt: skip
            result = _finish(value, grad, keep, peak, mass, total, ties, OP)
            tl.store(_pointers(out, out_stride, row, column, ROWS, COLUMNS), result, mask=inside)
