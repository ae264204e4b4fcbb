import jax
import pytest

from jax_softmax._ops.linear import chunks


@pytest.fixture(autouse=True)
def _exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def unrolled(monkeypatch):
    """Gives the CPU the program that a GPU gets."""
    sweep = chunks.sweep
    monkeypatch.setattr(chunks, "sweep", lambda *arguments, unroll: sweep(*arguments, unroll=True))
