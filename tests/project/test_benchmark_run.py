"""The benchmark itself, on tiny sizes, on JAX's default device."""

import dataclasses
import importlib.util
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_softmax
from benchmarks.__main__ import main
from benchmarks.case import DTYPES, Case
from benchmarks.measure import runner, trial
from benchmarks.measure.machine import Machine
from benchmarks.results import Run
from benchmarks.suites import SUITES, attention, sampling, softmax
from benchmarks.work import Noise, Work
from support import assert_gradient_close

ROOT = Path(__file__).parents[2]
FORWARD = Case("odd", "softmax", (40, 197), -1, "float32", "forward")
BACKWARD = dataclasses.replace(FORWARD, direction="backward")


@pytest.fixture(scope="module")
def machine():
    return Machine()


def measure(machine, *cases, suite="softmax", peers=("xla",)):
    return list(runner.measure(cases, SUITES[suite].work, machine, peers))


def replace_ours(monkeypatch, function):
    def work(case):
        return dataclasses.replace(softmax.SUITE.work(case), ours=function)

    monkeypatch.setitem(SUITES, "softmax", dataclasses.replace(softmax.SUITE, work=work))


def test_the_command_writes_json_tables_and_progress(tmp_path):
    output = tmp_path / "new" / "run.json"
    filters = "--regime odd --dtype float16 --peer xla,floor --max-elements 4096"
    command = [sys.executable, "-m", "benchmarks", *filters.split(), "--output", output]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    run = Run.load(output)
    assert run.command.endswith(f"python build.py bench {filters}")
    assert [str(result.case) for result in run.results] == [
        "20x197 float16 forward",
        "20x197 float16 backward",
        "6x601 float16 forward",
        "6x601 float16 backward",
        "5x781 float16 forward",
        "5x781 float16 backward",
    ]
    assert [result.moved_bytes for result in run.results[:2]] == [20 * 197 * 4, 20 * 197 * 6]
    assert all(r.time(peer) > 0 for r in run.results for peer in ("ours", "xla", "floor"))
    schedule = jax_softmax.explain(jnp.zeros((20, 197), "float16")).schedule
    assert [r.figure("ours", "schedules")[0] for r in run.results[:2]] == [schedule] * 2
    assert "6/6 odd 5x781 float16 backward" in done.stderr
    assert "targets measured here" in done.stdout
    if importlib.util.find_spec("matplotlib"):
        assert output.with_name("run-softmax.png").read_bytes().startswith(b"\x89PNG")


def assert_measured(results):
    assert results
    for result in results:
        assert not result.failures, result
        assert all(figures["us"] > 0 for figures in result.peers.values()), result


@pytest.mark.parametrize(
    ("suite", "names"),
    [
        ("models", "gemma_decoding"),
        ("attention", "sinks"),
        ("decode", "ragged"),
        ("fuse", "one_hot"),
        ("linear", "linear"),
        ("sampling", "top-k 50, top-p, model-like"),
        ("merge", "merge"),
        ("softmax", "logsumexp"),
    ],
)
def test_a_case_of_a_suite_passes_its_check(machine, suite, names):
    pytest.importorskip("optax")
    case = next(c for c in SUITES[suite].all_cases(max_elements=4096) if names in str(c))
    (result,) = measure(machine, case, suite=suite)
    assert_measured([result])
    assert result.speedup("xla") > 0
    assert result.scratch("ours") >= 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("suite", SUITES)
def test_every_kind_of_work_passes_its_check(machine, suite):
    pytest.importorskip("optax")
    kinds = {(c.op, c.options): c for c in SUITES[suite].all_cases(max_elements=4096)}
    assert_measured(measure(machine, *kinds.values(), suite=suite, peers=["xla", "cudnn"]))


@pytest.mark.parametrize("options", [(), ("padding",), ("window 5",)], ids=str)
def test_cudnn_is_asked_for_the_same_attention_at_an_odd_length(monkeypatch, options):
    monkeypatch.setattr(attention, "cudnn", lambda x, **o: jax.nn.dot_product_attention(**x, **o))
    work = attention.SUITE.work(Case("attention", "attention", (3, 13, 2, 1, 8), options=options))
    operands = jax.jit(lambda key: work.operands(Noise(jax.random.normal(key, (2**15,)))))
    operands = operands(jax.random.key(0))
    for name in {"cudnn", "cudnn_array"} & set(work.peers):
        results = (jax.jit(function)(*operands) for function in (work.peers[name], work.stock))
        for actual, expected in zip(*results, strict=True):
            assert_gradient_close(actual, expected, dtype=jnp.bfloat16)


def test_cold_calls_take_turns_on_copies_that_outgrow_l2(monkeypatch, machine):
    monkeypatch.setattr(machine, "l2_bytes", 100)
    addresses = []

    def note(x):
        addresses.append(x.unsafe_buffer_pointer())

    settings = {"cold": True, "jitted": False, "times_stock": False, "clock": "wall"}
    work = Work(lambda noise: (noise.normal((50,), "float32"),), note, note, None, 50, **settings)
    assert_measured(list(runner.measure([FORWARD], lambda case: work, machine, ["floor"])))
    assert len(set(addresses[:4])) == trial._COLD_CACHES * 100 // 200 == 4
    assert addresses[4:8] == addresses[:4]


@pytest.mark.parametrize("filters", [{"top_k": 2}, {"top_p": 0.8}, {"min_p": 0.2}])
def test_a_token_outside_the_kept_set_fails_the_check(filters):
    is_kept = jax.jit(lambda token: sampling.is_kept(token, jnp.float32([0, 2, 1, -1]), **filters))
    assert [bool(is_kept(token)) for token in (2, 0, -1)] == [True, False, False]


@pytest.mark.parametrize(
    ("options", "direction", "passes"),
    [
        ("scale mask fill float32", "forward", 3),
        ("scale softcap bias window sink", "backward", 4),
        ("learned_scale learned_bias causal", "both", 5),
    ],
)
def test_every_option_and_spelling_passes_its_check(machine, options, direction, passes):
    case = Case(
        "options", "softmax", (1, 2, 140, 140), -1, "bfloat16", direction, (*options.split(),)
    )
    (result,) = measure(machine, case, suite="options", peers=["xla", "floor"])
    assert not result.failures, result
    assert {"ours", "xla", "xla/16-bit", "xla_floor"} <= set(result.peers)
    assert result.moved_bytes == passes * 2 * case.elements


def test_a_seed_decides_its_cases():
    first, again, other = (
        [case for suite in SUITES.values() for case in suite.all_cases(seed) if case.is_drawn]
        for seed in (1, 1, 2)
    )
    assert first == again
    assert not set(first) & set(other)
    assert {case.axis for case in first} == {-1, 0, 1}
    assert {case.dtype for case in first} == set(DTYPES)
    logits = [case for case in first if case.kind not in ("small", "attention", "decode")]
    assert all(2**24 <= case.elements <= 2**28 for case in logits)


def test_pytorch_is_checked_and_timed_too(machine):
    if machine.torch_device is None:
        pytest.skip("no PyTorch is installed for this device")
    for result in measure(machine, FORWARD, BACKWARD, peers=["torch", "floor"]):
        assert set(result.peers) == {"ours", "torch", "xla_floor", "torch_floor"}
        assert all(result.time(peer) > 0 for peer in result.peers), result
        assert result.figure("torch", "error") < 1e-5


def test_torch_compile_compiles_every_shape():
    torch = pytest.importorskip("torch")
    from benchmarks.measure import torch_softmax

    graphs = []
    for width in range(2, 12):  # More than Dynamo's limit of recompilations.
        compiled = torch_softmax.compiled(False, -1, lambda graph, _: graphs.append(graph) or graph)
        assert compiled(torch.zeros(2, width))[0, 0] == pytest.approx(1 / width)
    assert len(graphs) == 10


@pytest.mark.parametrize(
    ("case", "wrong"),
    [
        (FORWARD, lambda x: jax.nn.softmax(x).at[-1, -1].multiply(1.0001)),
        (FORWARD, lambda x: jax.nn.softmax(x).at[17, 3].set(jnp.nan)),
        (BACKWARD, lambda x: jax.nn.softmax(x).at[-1].multiply(1.001)),
    ],
    ids=["one entry", "NaN", "one row's gradient"],
)
def test_a_wrong_result_is_not_timed(monkeypatch, machine, case, wrong):
    replace_ours(monkeypatch, wrong)
    (result,) = measure(machine, case)
    assert "wrong result" in result.failures["ours"]
    assert result.time("ours") is None
    assert result.time("xla") > 0


def test_a_failure_is_recorded_and_the_run_goes_on(monkeypatch, tmp_path, capsys):
    def fails_on_197(x):
        if x.shape[-1] == 197:
            raise RuntimeError("no such\nkernel")
        return jax.nn.softmax(x)

    replace_ours(monkeypatch, fails_on_197)
    monkeypatch.setenv("JAX_SOFTMAX_BACKEND", "auto")  # So that what `main` sets is undone.
    filters = "--regime odd --dtype float32 --direction forward --peer xla --max-elements 999"
    assert main([*filters.split(), "--output", str(tmp_path / "run.json")]) == 1
    first, second, _ = Run.load(tmp_path / "run.json").results
    assert first.failures == {"ours": "RuntimeError: no such kernel"}
    assert second.time("ours") > 0
    assert "no such kernel" in capsys.readouterr().out


def test_a_stopped_run_keeps_its_results(monkeypatch, tmp_path, capsys):
    def stops_after_one(*arguments, measure=runner.measure):
        yield next(measure(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "measure", stops_after_one)
    monkeypatch.setenv("JAX_SOFTMAX_BACKEND", "auto")
    output = str(tmp_path / "run.json")
    with pytest.raises(KeyboardInterrupt):
        main(["--regime", "eager", "--dtype", "float32", "--output", output])
    assert main(["--show", output]) == 0
    assert "cut short after 1 of 3 cases" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--regime narow", "'narow' is none of"),
        ("modles", "'modles' is none of"),
        ("--max-elements 0", "not a whole number above 0"),
        ("--regime linear --dtype float32", "no case passes these filters"),
        ("--output README.md", "ends in .json"),
        ("--show absent.json", "No such file"),
        (f"--show {__file__}", "does not hold the benchmark's results"),
    ],
)
def test_bad_arguments_are_refused(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split(maxsplit=3))
    assert message in capsys.readouterr().err


def test_the_sweep_has_powers_of_two_their_neighbours_and_others():
    widths = softmax.sweep_widths()
    assert (len(widths), widths[0], widths[-1]) == (100, 2, 2**22)
    assert {2**power + step for power in range(2, 22) for step in (-1, 0, 1)} < set(widths)


def test_shrinking_gives_up_rows_before_width():
    case = Case("axis", "softmax", (64, 1000, 50), 1, "float32", "forward")
    assert case.with_fewer_rows(10**9) == case
    assert case.with_fewer_rows(100_000).shape == (2, 1000, 50)
    assert case.with_fewer_rows(3000).shape == (1, 1000, 3)
    assert case.with_fewer_rows(10).shape == (1, 10, 1)


@pytest.mark.parametrize("wrong", [1.2, jnp.nan])
def test_a_step_that_differs_from_stock_is_not_timed(machine, wrong):
    def step(factor):
        return lambda x: (x.sum(), {"weights": x * factor})

    work = Work(lambda noise: (noise.normal((8,)),), step(wrong), step(1), "like_stock")
    (result,) = runner.measure([FORWARD], lambda case: work, machine, [])
    assert list(result.failures) == ["ours"]
    assert "wrong result" in result.failures["ours"]
