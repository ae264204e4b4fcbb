"""`where`: how it broadcasts, and that nothing behind it reaches a result."""

import numpy as np
import pytest

from support import random_mask, random_values
from support.checks import DROP_INS, NORMALISERS, check, over

SHAPE = (2, 3, 4, 19)


@over(*DROP_INS)
@pytest.mark.parametrize(
    "mask_shape", [SHAPE, (19,), (4, 19), (2, 1, 1, 19), (2, 1, 4, 19), (3, 1, 1), ()], ids=str
)
def test_a_mask_broadcasts(name, backend, mask_shape):
    check(name, backend, random_values(SHAPE), where=random_mask(mask_shape, seed=1))


@over(*DROP_INS)
@pytest.mark.parametrize(
    ("axis", "mask_shape"),
    [
        (0, SHAPE),
        (1, (2, 3, 1, 19)),
        (2, (4, 1)),
        ((2, 3), (19,)),
        ((0, 2), (4, 1)),
        (None, (4, 1)),
    ],
    ids=str,
)
def test_a_mask_broadcasts_with_other_axes(name, backend, axis, mask_shape):
    x = random_values(SHAPE, "bfloat16")
    check(name, backend, x, axis=axis, where=random_mask(mask_shape, seed=1))


@over(*DROP_INS)
@pytest.mark.parametrize("axis", [-1, 0])
def test_a_mask_of_higher_rank_broadcasts_the_input(name, backend, axis):
    where = np.array([[True, True, False], [False, True, True]])
    check(name, backend, np.float32([1, 2, 3]), axis=axis, where=where)


@over("softmax")
def test_a_mask_broadcast_along_every_other_axis(name, backend):
    check(name, backend, random_values((2,) * 9 + (3,)), where=random_mask((2, 1) * 4 + (2, 3)))


@over(*DROP_INS)
@pytest.mark.parametrize(("width", "dtype"), [(9001, "float32"), (6, "float16"), (300, "bfloat16")])
def test_garbage_behind_the_mask_is_ignored(name, backend, width, dtype):
    x, where = random_values((5, width), dtype), random_mask((5, width))
    where[1] = False
    where[2] = np.arange(width) == width - 1
    garbage = np.resize([np.nan, np.inf, -np.inf, 6e4], x.shape)
    x = np.where(where, x, garbage.astype(x.dtype))
    if name in NORMALISERS:
        cotangent = np.where(where, random_values(x.shape, seed=1), garbage[::-1])
    else:
        cotangent = [1, np.nan, 2, 3, 4]
    value, gradients = check(name, backend, x, where=where, cotangent=cotangent)
    assert np.all(value[1] == (0 if name == "softmax" else -np.inf))
    assert np.all(gradients["x"][~where] == 0)


@over(*DROP_INS)
def test_everything_masked(name, backend):
    value, gradients = check(name, backend, random_values((3, 40)), where=np.array(False))
    assert np.all(value == (0 if name == "softmax" else -np.inf))
    assert np.all(gradients["x"] == 0)
