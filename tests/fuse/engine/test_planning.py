"""What the engine opens, what it refuses for every rule, how it selects, and how long it takes."""

import cProfile
import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import xla_metadata
from jax.nn import log_softmax, logsumexp, softmax

from fuse.compare import assert_alike, check, fuse_small, kernels_in, operands
from fuse.spellings import integer_loss, normalised, pick, shifted
from jax_softmax._fuse.engine.plan import Surroundings, make_plan
from jax_softmax._fuse.model import cost
from jax_softmax._fuse.model.cost import ByMode, Cost, Estimate, both
from jax_softmax._fuse.model.speeds import SPEEDS
from jax_softmax._fuse.rules import stored_softmax
from jax_softmax._fuse.rules.all_rules import RULES

FLOATS, FIXED = operands()
X, LABELS = FLOATS["x"], FIXED["labels"]


def needs(owner, name):
    return pytest.mark.skipif(not hasattr(owner, name), reason=f"this JAX has no {name}")


def loss(x):
    return integer_loss(x, LABELS)


@pytest.fixture
def flag(request):
    if request.param not in jax.config.values:
        pytest.skip(f"this JAX has no {request.param}")
    before = jax.config.values[request.param]
    jax.config.update(request.param, True)
    yield
    jax.config.update(request.param, before)


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_jvp3"], indirect=True)
def test_it_looks_inside_under_the_flags_of_coming_releases(flag):
    check(jax.checkpoint(lambda x: softmax(x * 2)), X)


@pytest.mark.parametrize("flag", ["jax_custom_vjp3"], indirect=True)
def test_a_body_that_stays_closed_is_named(flag):
    function = jax.custom_vjp(lambda x: softmax(x))
    function.defvjp(lambda x: (function(x), None), lambda _, cotangent: (cotangent,))
    assert "inside `custom_vjp3`" in fuse_small(function).explain(X)[0].reason


@needs(xla_metadata, "xla_metadata_call")
def test_it_looks_inside_a_call_with_metadata():
    function = xla_metadata.xla_metadata_call(loss, purpose="mine")
    check(function, X)
    assert "mine" in jax.jit(fuse_small(function)).lower(X).as_text()


def test_a_custom_vmap_is_opened_and_stays_in_force():
    function = jax.custom_batching.custom_vmap(lambda x: softmax(x))
    function.def_vmap(lambda size, is_batched, x: (-x, True))
    check(function, X, transform=lambda f: lambda x: (f(x), jax.vmap(f)(x[None])))


def noted(function):
    return xla_metadata.set_xla_metadata(purpose="mine")(function)


REQUESTS = {
    "metadata on a step": (lambda x: softmax(noted(lambda x: x * 2)(x)), "mine"),
    "metadata on a repeated step": (lambda x: (softmax(x * 2), noted(lambda x: x * 2)(x)), "mine"),
    "accuracy": (
        lambda x: normalised(lax.exp(shifted(x), accuracy=lax.AccuracyMode.HIGHEST)),
        "HIGHEST",
    ),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_in_the_code_is_kept(name):
    function, word = REQUESTS[name]
    assert word in jax.jit(fuse_small(function)).lower(X).as_text()


def test_a_request_is_named_with_its_line():
    reason = fuse_small(REQUESTS["accuracy"][0]).explain(X)[0].reason
    assert reason.startswith("a kernel would drop `accuracy=` (test_planning.py:")


@needs(jax, "Inline")
def test_a_call_that_xla_is_to_inline_stays_a_call():
    function = jax.jit(lambda x: softmax(x * 2), inline=jax.Inline.XLA_LATE)
    call = jax.make_jaxpr(fuse_small(function))(X).eqns[-1]
    assert call.params["inline"] == jax.Inline.XLA_LATE and "jax_softmax" in str(call)


def test_a_rounding_step_is_not_taken_for_a_reduction():
    (finding,) = fuse_small(lambda x: loss(lax.reduce_precision(x, 8, 7))).explain(X)
    assert "computes these logits as it goes" in finding.reason


def with_extra(x):
    log_probs = log_softmax(x)
    return pick(log_probs, LABELS), jnp.cumsum(log_probs, -1)


DEAD_READERS = {
    "directly": lambda x: with_extra(x)[0],
    "remat": lambda x: jax.checkpoint(with_extra)(x)[0],
    "scan": lambda x: lax.scan(lambda x, _: (x / 2, with_extra(x)), x, length=2)[1][0],
}


@pytest.mark.parametrize("name", DEAD_READERS)
def test_a_dead_reader_blocks_nothing(name):
    check(DEAD_READERS[name], X)


def test_a_live_reader_is_named():
    assert "`cumsum` also reads" in fuse_small(with_extra).explain(X)[0].reason


def estimate(time, memory=0):
    return Estimate(Cost(both(100), memory=both(4e9)), Cost(both(time), memory=both(4e9 + memory)))


@pytest.mark.parametrize(
    ("time", "memory", "is_taken"),
    [(90, 0, True), (95, 0, False), (50, 1, False), (100, -1e9, True), (101, -3e9, False)],
)
def test_the_policy(time, memory, is_taken):
    assert (cost.objection(estimate(time, memory), "forward", SPEEDS["gpu"]) is None) == is_taken


def test_arithmetic_counts_as_time():
    speeds = SPEEDS["gpu"]
    heavy = Estimate(Cost(both(100)), Cost(both(10), flops=both(90 * speeds.flops_a_byte)))
    assert "1.00 of XLA's time" in cost.objection(heavy, "training", speeds)


@pytest.mark.parametrize(
    ("wide", "narrow", "narrow_wins"),
    [((80, 0), (70, 0), True), ((70, 0), (80, 0), False), ((99, -2e9), (70, -5e8), False)],
)
def test_of_two_that_overlap_a_gigabyte_decides_and_then_time(wide, narrow, narrow_wins):
    assert cost.beats(estimate(*narrow), [estimate(*wide)], "forward", SPEEDS["gpu"]) == narrow_wins


@pytest.mark.parametrize("mode", cost.MODES)
def test_two_rules_may_each_win_a_mode(mode, monkeypatch):
    def doubled_in_xla(facts):
        """Covers the stored softmax and the step after it, and pays in one mode."""
        for stored in stored_softmax.find(facts):
            (x,), result = stored.inputs, stored.outputs[0].only_user.outputs[0]
            ours = Cost(ByMode(**{mode: 0, ({*cost.MODES} - {mode}).pop(): 1e12}))
            yield dataclasses.replace(
                stored,
                outputs=[result],
                build=lambda arrays, x=x: [softmax(arrays[x]) @ X[0].T],
                estimate=Estimate(stored.estimate.stock, ours),
                kernel="wide",
            )

    def function(x):
        return softmax(x) @ X[0].T

    monkeypatch.setattr("jax_softmax._fuse.engine.plan.RULES", {"wide": doubled_in_xla} | RULES)
    fused = fuse_small(function)
    assert {f.kernel for f in fused.explain(X) if f.when == mode} == {"wide"}
    programs = {"forward": lambda f: f, "training": lambda f: jax.grad(lambda x: f(x).var())}
    for name, transform in programs.items():
        lowered = jax.jit(transform(fused)).lower(X)
        assert bool(kernels_in(lowered)) == (name != mode)
        assert_alike(lowered.compile()(X), transform(function)(X))


def temperatures(count, x):
    return sum(logsumexp(x / (1 + step), -1) for step in range(count))


def nested_checkpoints(depth, x):
    function = softmax
    for _ in range(depth // 4):
        function = jax.checkpoint(functools.partial(lambda f, x: softmax(f(f(x))), function))
    return function(x)


def heads_of_one_checkpoint(count, x):
    scores = jax.checkpoint(lambda x: [x @ jnp.full((200, 200), step) for step in range(count)])(x)
    return [softmax(score) for score in scores]


@pytest.mark.parametrize(
    "size", [64, pytest.param(640, marks=pytest.mark.exhaustive)], ids=["usual", "ten times"]
)
@pytest.mark.parametrize("program", [temperatures, nested_checkpoints, heads_of_one_checkpoint])
def test_planning_is_linear(program, size):
    def calls(size):
        size = min(size, 128) if program is nested_checkpoints else size  # JAX recurses.
        jaxpr = jax.make_jaxpr(functools.partial(program, size))(X)
        with cProfile.Profile() as profile:
            assert make_plan(jaxpr, Surroundings("cpu")).parts
        return sum(entry.callcount for entry in profile.getstats()) / size

    assert calls(2 * size) < 1.1 * calls(64)
