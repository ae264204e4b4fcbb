"""Every CUDA schedule, forced and at the widths where the plan changes, against float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_softmax
from jax_softmax._backends.extension import native
from jax_softmax._backends.native import scratch_words
from jax_softmax._testing import force_schedule
from support import DTYPES, assert_same_bits, random_mask, random_values
from support.checks import FUNCTIONS, NORMALISERS, PER_ROW, check
from support.graphs import compile_as_graph
from support.schedules import SHAPES, STREAMING_TWIN

pytestmark = pytest.mark.gpu


@pytest.fixture(params=native.cuda_schedules)
def schedule(request):
    """A forced schedule runs or raises, so a test that passes has run it."""
    if "cluster" in request.param and native.device_facts()["max_cluster_blocks"] == 1:
        pytest.skip("this GPU has no clusters")
    with force_schedule(request.param):
        yield request.param


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_plain(schedule, name, dtype):
    for shape in SHAPES[schedule]:
        x = random_values(shape, dtype)
        expected = schedule if name in NORMALISERS else STREAMING_TWIN.get(schedule, schedule)
        assert jax_softmax.explain(x, 1, function=name).schedule == expected
        check(name, "cuda", x, axis=1)


def _row_options(shape):
    batch = shape[:1] + shape[2:]
    return {
        "where": random_mask(shape[1:]),
        "scale": np.expand_dims(0.5 + np.abs(random_values(batch, seed=1, spread=0.3)), 1),
        "softcap": 6.0,
        "bias": random_values(shape, "bfloat16", seed=2),
        "lengths": np.random.default_rng(3).integers(-1, shape[1] + 2, batch, np.int32),
    }


@pytest.mark.parametrize(("dtype", "out"), [("float32", "bfloat16"), ("float16", "float32")])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_options_together(schedule, name, dtype, out):
    for shape in SHAPES[schedule]:
        x, options = random_values(shape, dtype), _row_options(shape)
        check(name, "cuda", x, axis=1, dtype=out, wrt=["x"], **options)
    check(name, "cuda", x, axis=1, dtype=out, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_scale_and_masks(schedule, name, dtype):
    for shape in SHAPES[schedule]:
        options = {key: _row_options(shape)[key] for key in ("where", "scale", "lengths")}
        check(name, "cuda", random_values(shape, dtype), axis=1, wrt=["x"], **options)


@pytest.mark.parametrize("option", ["where", "scale", "softcap", "bias", "lengths"])
def test_option_alone(schedule, option):
    shape = SHAPES[schedule][1]
    x = random_values(shape, "bfloat16")
    check("softmax", "cuda", x, axis=1, wrt=["x"], **{option: _row_options(shape)[option]})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_loss_options_together(schedule, dtype):
    for shape in SHAPES[schedule]:
        options = _row_options(shape)
        labels = np.random.default_rng(4).integers(3, size=options["lengths"].shape, dtype=np.int32)
        options["where"][:3] = True
        check(
            "cross_entropy",
            "cuda",
            random_values(shape, dtype),
            axis=1,
            labels=labels,
            wrt=["x"],
            where=options["where"][None],
            scale=options["scale"],
            softcap=6.0,
            ignore_index=1,
            label_smoothing=0.1,
            z_loss=1e-3,
        )


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_special_rows_stay_apart(schedule, name):
    for shape in SHAPES[schedule]:
        x = random_values(shape)
        x[1, -1], x[2, 0], x[3], x[4, :-2] = np.nan, np.inf, -np.inf, -np.inf
        x[5] = np.finfo(np.float32).min
        check(name, "cuda", x, axis=1, wrt=[])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("inner", [2, 3, 12, 49, 255, 257])
def test_slabs_that_start_within_a_pack_keep_out_their_neighbours(inner, dtype):
    x = random_values((9, 1001, inner), dtype)
    x[2, 0], x[2, -1], x[5] = np.nan, np.nan, x[5] + 100
    plan = native.plan_cuda(x.shape, dtype, scratch_words=4)
    assert "columns" in plan["schedule"]
    check("softmax", "cuda", x, axis=1, wrt=[])
    check("log_softmax", "cuda", x[3:], axis=1)
    check("cross_entropy", "cuda", x[3:], axis=1)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 45, 1001), "bfloat16"),
        ((2, 701, 1030), "float16"),
        ((1, 3001, 516), "bfloat16"),
        ((3, 301, 1003), "float32"),
    ],
)
def test_tiles_whose_lines_start_within_a_pack_keep_out_their_neighbours(shape, dtype):
    plan = native.plan_cuda(shape, dtype)
    assert "columns" in plan["schedule"] and plan["pack"] > 1
    x = random_values(shape, dtype)
    check("softmax", "cuda", x, axis=1)
    check("log_softmax", "cuda", x, axis=1)
    x[:, 0, ::3], x[:, -1, -1] = np.nan, np.inf
    check("softmax", "cuda", x, axis=1, wrt=[])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 3, 70001), "float16"),
        ((1, 9, 150002), "bfloat16"),
        ((5, 31, 3004), "bfloat16"),
        ((2, 16, 9001), "float32"),
    ],
)
def test_tiles_of_short_rows_keep_out_their_neighbours(shape, dtype):
    plan = native.plan_cuda(shape, dtype)
    assert plan["schedule"] == "span" and 0 < plan["tile_rows"] < shape[2]
    x = random_values(shape, dtype)
    check("log_softmax", "cuda", x, axis=1)
    check("softmax", "cuda", x, axis=1, wrt=["x"], scale=0.5, where=random_mask(shape))
    x[:, 0, ::3], x[:, -1, -1] = np.nan, np.inf
    check("softmax", "cuda", x, axis=1, wrt=[])


@pytest.mark.parametrize("shape", [(1500, 47, 101), (1500, 9, 601)])
def test_slabs_that_go_one_by_one_keep_out_their_neighbours(shape):
    plan = native.plan_cuda(shape, "bfloat16")
    assert (plan["schedule"], plan["slabs"], plan["tile_rows"]) == ("span", 1, 0)
    x = random_values(shape, "bfloat16")
    x[::2, 0, 0], x[::3, -1, -1] = np.nan, np.inf
    check("softmax", "cuda", x, axis=1, wrt=[])


@pytest.mark.parametrize(
    ("shape", "takes_tickets"),
    [((10, 2**20 + 1), False), ((24, 700001), True), ((3, 2**22), False), ((16, 2**20 + 1), False)],
)
def test_rows_that_queue_for_the_chip(shape, takes_tickets):
    """Two waves, tickets, one row at a time, and parts that overflow to make room for a row."""
    facts = native.device_facts()
    if (facts["multiprocessors"], facts["shared_bytes_per_multiprocessor"]) != (132, 228 * 1024):
        pytest.skip("these shapes queue in these ways only on an H100 or H200")
    x = random_values(shape)
    plan = native.plan_cuda((*shape, 1), "float32", scratch_words=scratch_words(x[0].nbytes))
    assert (plan["schedule"], plan["takes_tickets"]) == ("split", takes_tickets)
    assert shape[0] * plan["parts"] > 2 * facts["multiprocessors"]
    check("softmax", "cuda", x, axis=1)


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("softmax", (3, 2**23 + 1), "float32"),
        ("softmax", (1, 2**24 + 8), "bfloat16"),
        ("log_softmax", (2, 2**24 - 3), "float16"),
    ],
)
def test_rows_that_overflow_the_chip(name, shape, dtype):
    """A rising row moves its maximum at every step."""
    x = random_values(shape, dtype)
    x[0] = np.linspace(-8, 8, shape[1])
    assert "read twice" in jax_softmax.explain(x, function=name).reason
    check(name, "cuda", x, axis=1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", PER_ROW)
def test_a_streaming_thread_with_any_number_of_packs(name, dtype):
    """From an empty queue to one that is refilled twice, with neighbours that have a pack less."""
    for packs in (2, 3, 9, 17, 26, 43):
        x = random_values((20000, packs * 16 // jnp.dtype(dtype).itemsize), dtype)
        assert jax_softmax.explain(x, function=name).schedule == "stream"
        check(name, "cuda", x)


def test_graph_replay_gives_the_eager_bits(schedule):
    def step(x):
        return 40 * jax_softmax.softmax(x, 1, backend="cuda")

    x = expected = jnp.asarray(random_values(SHAPES[schedule][0]))
    for _ in range(3):
        expected = step(expected)
    replayed = compile_as_graph(jax.jit(lambda x: step(step(step(x)))).lower(x))
    for _ in range(3):
        assert_same_bits(replayed(x), expected)


def _widths_at_limits(outer, inner, dtype, op):
    """The last width of each stretch that has one schedule, found by bisection."""

    def schedule_at(width):
        shape = (outer, width, inner)
        words = scratch_words(width * jnp.dtype(dtype).itemsize)
        plan = native.plan_cuda(shape, dtype, op=op, scratch_words=words)
        return plan["schedule"]

    widths = [2**power + 1 for power in range(23) if 2**power * outer * inner <= 2**22]
    for low, high in itertools.pairwise(widths):
        if schedule_at(low) == schedule_at(high):
            continue
        while high - low > 2:
            middle = (low + high) // 2 | 1
            low, high = (middle, high) if schedule_at(middle) == schedule_at(low) else (low, middle)
        yield from range(low - 1, high + 2)


@pytest.mark.parametrize("op", ["softmax", "softmax_grad"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("outer", "inner"), [(2, 1), (140, 1), (1, 64)])
def test_widths_around_each_limit(outer, inner, dtype, op):
    widths = list(_widths_at_limits(outer, inner, dtype, op))
    assert widths
    for width in widths:
        x = random_values((outer, width, inner), dtype)
        check("softmax", "cuda", x, axis=1, wrt=["x"] if op == "softmax_grad" else [])


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("shape", [(2, 2**20 + 1), (40, 50257), (1, 20000, 48)])
def test_plan_for_a_gpu_without_clusters(name, shape):
    x = random_values(shape, "bfloat16")
    with force_schedule("without_clusters"):
        assert "cluster" not in jax_softmax.explain(x, 1, function=name).schedule
        check(name, "cuda", x, axis=1)


def test_a_split_launch_beside_a_busy_stream_gives_the_same_bits():
    """Its blocks wait for each other, so all must become resident whatever else is running."""
    torch = pytest.importorskip("torch", reason="PyTorch keeps the other stream busy")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch, which keeps the other stream busy, has no GPU")
    x = jnp.asarray(random_values((16, 2**20 + 1)))
    softmax = jax.jit(lambda x: jax_softmax.softmax(x, backend="cuda"))
    with force_schedule("split"):
        expected = softmax(x).block_until_ready()
        with torch.cuda.stream(torch.cuda.Stream()):
            matrix = torch.ones(4096, 4096, device="cuda")
            for _ in range(50):
                matrix @ matrix
            for result in [softmax(x) for _ in range(5)]:
                assert_same_bits(result, expected)
    torch.cuda.synchronize()


def test_a_schedule_that_cannot_run_is_refused():
    with force_schedule("warp"), pytest.raises(jax.errors.JaxRuntimeError, match="too wide"):
        jax_softmax.softmax(jnp.zeros((2, 50257)), backend="cuda").block_until_ready()
