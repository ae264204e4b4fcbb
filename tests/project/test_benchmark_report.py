"""Verdicts on made-up runs, and the docs page against the saved ones."""

import pytest

from benchmarks import publish, report
from benchmarks.case import DTYPES
from benchmarks.results import Result, Run
from benchmarks.suites import SUITES

CASES = [case for suite in SUITES.values() for case in suite.all_cases(draws=10)]


def made_up_run(regimes, figures, backend="cuda", dtypes=("bfloat16", "float32")):
    """`figures(case)` gives each peer's microseconds, or its whole entry."""
    results = []
    for case in CASES:
        if case.regime in regimes and case.dtype in dtypes:
            peers = {k: v if isinstance(v, dict) else {"us": v} for k, v in figures(case).items()}
            results.append(Result(case, 44_000_000, peers))
    machine = {
        "backend": backend,
        "device": "Made up",
        "cores": 1,
        "load": 0,
        "peak_bytes_per_second": 4.4e12 / 0.915,
        "versions": {"jax": 1, "jax-softmax": 2},
    }
    return Run(machine, "command", "2000-01-01", len(results), results)


def verdicts(run):
    return [found for suite in SUITES.values() for found in suite.verdicts(run)]


def verdict(run, start):
    (found,) = [found for found in verdicts(run) if found.name.startswith(start)]
    return found


def test_one_slow_case_misses_a_target_against_the_faster_floor():
    def figures(case):
        slow = str(case) == "2097152x64 float32 backward"
        return {"ours": 106 if slow else 105, "xla_floor": 150, "torch_floor": 100}

    run = made_up_run(["narrow", "wide"], figures)
    narrow = verdict(run, "widths up to")
    assert (narrow.misses, narrow.worst) == (1, ("2097152x64 float32 backward", 1.06))
    assert verdict(run, "wide and").misses == 0
    assert "MISSED in 1 of 12" in report.targets(run)
    assert "1 of the 2 targets" in report.targets(run)


def test_long_rows_are_judged_by_their_width():
    run = made_up_run(["long"], lambda case: {"ours": 160, "xla_floor": 100})
    assert {found.name: found.misses for found in verdicts(run)} == {
        "rows of up to 2^21: time over the floor": 4,
        "longer rows, forward: time over the floor": 2,
        "longer rows, backward: time over the floor": 0,
    }


def test_stock_is_its_fastest_spelling():
    times = {"ours": 10, "xla": 30, "xla/one_hot": 9, "xla/gather": {"failure": "no"}}
    run = made_up_run(["distributions"], lambda case: times)
    assert run.results[0].speedup("xla") == 0.9
    assert verdict(run, "distributions: time over XLA").misses == len(run.results)


def test_a_drawn_case_has_the_target_of_the_regime_that_it_resembles():
    figures = {"ours": 106, "xla_floor": 100}
    run = made_up_run(["drawn mid", "drawn wide"], lambda case: figures, dtypes=DTYPES)
    assert verdict(run, "widths up to").misses == len(run.of("drawn mid")) == 3
    assert verdict(run, "wide and").misses == 0


def test_a_strong_dtype_does_not_hide_a_weak_one_in_a_mean():
    def figures(case):
        return {"ours": 10, "xla": 100 if case.dtype == "float32" else 14}

    assert verdict(made_up_run(["small"], figures, "cpu"), "main cases: speed").misses == 2


def test_the_cpu_is_judged_against_the_faster_peer():
    run = made_up_run(["mid"], lambda case: {"ours": 10, "xla": 30, "torch": 14}, "cpu")
    mean = verdict(run, "main cases: speed")
    assert (mean.worst[1], mean.misses) == (pytest.approx(1.4), 4)


def test_ten_times_the_rows_is_compared_at_the_same_width():
    def figures(case):
        cliff = 2 if case.shape == (1000, 781) else 1
        return {"ours": {"us": case.elements * cliff, "scratch_bytes": 4 * case.shape[0]}}

    run = made_up_run(["rows"], figures)
    time = verdict(run, "ten times the rows: growth of time")
    assert (time.misses, time.worst) == (2, ("1000x781 bfloat16 forward", 20))
    assert verdict(run, "ten times the rows: growth of scratch").misses == 0


def test_a_failure_misses_its_target_and_its_text_stays_text():
    run = made_up_run(["odd"], lambda case: {"ours": {"failure": "a|`<b>`\n#"}, "xla_floor": 1})
    assert verdict(run, "widths up to").misses == 12
    assert "ours: `a <b> #`" in report.summary(run)


def test_attention_is_judged_by_the_slower_way_of_giving_its_mask():
    run = made_up_run(["attention"], lambda case: {"ours": 200, "ours_array": 350})
    assert verdict(run, "attention: time over the first").misses == 2
    run = made_up_run(["decode"], lambda case: {"ours": 17, "ours_array": 19.8})
    assert verdict(run, "decode").worst[1] == pytest.approx(19.8 / (1.1 * 10 + 7))


def test_publishing_replaces_the_regimes_that_a_run_has(tmp_path):
    pytest.importorskip("matplotlib")
    figures = {"ours": {"us": 123, "scratch_bytes": 1}, "xla": {"us": 246, "scratch_bytes": 2}}
    run = made_up_run({case.regime for case in CASES}, lambda case: figures | {"xla_floor": 100})
    run.save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json") == run
    later = made_up_run(["training"], lambda case: {"ours": 45600, "xla": 136800})

    page = tmp_path / "page.md"
    page.write_text(publish.PAGE.read_text())
    publish.publish([run, later], tmp_path, page)
    text = page.read_text()
    assert text.count("`Made up, JAX 1, jax_softmax 2`") == len(SUITES)
    for part in "1.23; 1.23", "45.6", "3.00 in training and 2.00 in decoding", "(models.png)":
        assert part in text
    assert "MISSED" in report.summary(run) and "MISSED" not in text
    assert {path.name for path in tmp_path.glob("*.png")} == {"models.png", "softmax.png"}


def test_the_docs_page_matches_the_saved_runs():
    assert publish.PAGE.read_text() == publish.text(), "run `python -m benchmarks --publish`"
