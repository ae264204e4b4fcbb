"""What the tests share: a float64 oracle, the promised tolerances, and proof of what ran."""

from support.data import DTYPES, random_mask, random_values
from support.programs import backend_of, custom_calls, run_on
from support.tolerances import assert_close, assert_gradient_close, assert_same_bits

__all__ = [
    "DTYPES",
    "assert_close",
    "assert_gradient_close",
    "assert_same_bits",
    "backend_of",
    "custom_calls",
    "random_mask",
    "random_values",
    "run_on",
]
