"""Drawn shapes and options against float64."""

import pytest
from attention_cases import check, drawn

from jax_softmax._testing import force_attention


def seeds(usual, large):
    spare = (pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(usual, large))
    return pytest.mark.parametrize("seed", [*range(usual), *spare])


on_a_gpu = pytest.mark.backends("cuda")
each_kind_of_product = pytest.mark.parametrize("portable", [False, True], ids=["own", "portable"])


@seeds(16, 100)
@pytest.mark.backends("cpu")
def test_products_around_our_softmax(backend, seed):
    check(drawn(seed, longest=70, decodes=seed % 4 == 0), backend)


@seeds(2, 30)
@pytest.mark.backends("xla")
def test_xla_alone(backend, seed):
    check(drawn(seed, longest=20), backend)


@on_a_gpu
@seeds(80, 400)
@each_kind_of_product
def test_training(backend, portable, seed):
    with force_attention(portable=portable, pieces=(0, 1, 1, 2)[seed % 4]):
        check(drawn(seed, longest=520, decodes=seed % 10 == 0), backend)


@on_a_gpu
@seeds(80, 400)
@each_kind_of_product
def test_prefill_and_decoding(backend, portable, seed):
    with force_attention(portable=portable, pieces=(0, 0, 1, 3, 40)[seed % 5]):
        check(drawn(1000 + seed, longest=520, decodes=seed % 4 != 0), backend, trains=False)
