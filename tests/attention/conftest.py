import pytest

from jax_softmax._testing import force_attention

pytest.register_assert_rewrite("attention_cases")


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cuda-portable", marks=pytest.mark.gpu),
    ]
)
def path(request):
    """A backend's name. CUDA comes twice, since Hopper has products of its own."""
    backend, _, products = request.param.partition("-")
    if backend == "cpu":
        request.getfixturevalue("on_the_cpu")
    with force_attention(portable=bool(products)):
        yield backend
