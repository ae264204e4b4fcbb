"""The CUDA plan is a pure function, so every GPU's plans are checked here with no GPU."""

import itertools

import numpy as np
import pytest

from jax_softmax._backends.extension import native
from jax_softmax._backends.native import SMALLEST_SPLIT_ROW, scratch_words
from support.schedules import SHAPES

KB = 1024


def _device(multiprocessors, threads, shared, per_block, cluster):
    return {
        "multiprocessors": multiprocessors,
        "threads_per_multiprocessor": threads,
        "shared_bytes_per_multiprocessor": shared * KB,
        "shared_bytes_per_block": per_block * KB,
        "max_cluster_blocks": cluster,
    }


DEVICES = {
    "T4": _device(40, 1024, 64, 64, 1),
    "A100": _device(108, 2048, 164, 163, 1),
    "RTX 4090": _device(128, 1536, 100, 99, 1),
    "H100": _device(132, 2048, 228, 227, 16),
    "a slice of an H100": _device(16, 2048, 228, 227, 8),
    "RTX 5090": _device(170, 1536, 100, 99, 8),
}
# The floats of each op's summary, which for the last two include the rate.
SUMMARY_WORDS = {"softmax": 2, "softmax_grad": 2, "log_softmax_grad": 4, "loss": 6}
SUMMARY_WORDS |= {
    "softmax_grad_from_logits": 5,
    "loss_grad": 2,
    "kl_grad": 1,
    "entropy": 6,
    "kl": 7,
}
CALLS = [
    *((op, "whole") for op in ("softmax", "softmax_grad", "log_softmax_grad", "loss")),
    *(("softmax_grad_from_logits", "whole"), ("kl_grad", "whole")),
    *((op, "summarise") for op in ("softmax", "loss", "entropy", "kl")),
    *(("softmax", "finish"), ("loss_grad", "finish")),
]
HOLDING = ("warp", "block", "block_cluster", "staged", "cluster", "split")
TYPED = ("plain", "scaled", "typed_masked", "typed_biased", "typed_capped", "typed_capped_masked")
WIDTHS = sorted(
    {2**power + step for power in range(1, 34) for step in (-1, 0, 1)}
    | {int(2**power) for power in np.random.default_rng(0).uniform(1, 24, 40)}
)


def _plans(device, dtype, options):
    for (op, phase), width, (outer, inner) in itertools.product(
        CALLS, WIDTHS, [(1, 1), (7, 1), (100_000, 1), (3, 3), (1, 8), (500, 197), (2, 4096)]
    ):
        if outer * width * inner <= 2**35:
            shape, words = (
                (outer, width, inner),
                scratch_words(width * (4 if dtype == "float32" else 2)),
            )
            call = {"op": op, "phase": phase, "options": options, "scratch_words": words}
            yield shape, call, native.plan_cuda(shape, dtype, device=device, **call)


def _sure_to_be_resident(plan, device):
    """The kernel's launch bounds promise registers for this many threads on a multiprocessor."""
    threads = 1024 if plan["variant"] in TYPED else 768
    by_memory = device["shared_bytes_per_multiprocessor"] // (plan["shared_bytes"] + 2 * KB)
    return device["multiprocessors"] * min(threads // plan["threads"], by_memory)


@pytest.mark.parametrize(
    "options", [[], ["scale"], ["where", "scale"], ["bias"], ["softcap"], ["softcap", "bias"]]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", DEVICES)
def test_every_plan_fits_its_device(name, dtype, options):
    device = DEVICES[name]
    for shape, call, plan in _plans(device, dtype, options):
        context, schedule = (shape, call, plan), plan["schedule"]
        assert plan["refusal"] is None and plan["reason"], context
        assert schedule != "online", context
        assert plan["variant"] != "plain" or not options, context
        assert plan["variant"] != "general" or schedule not in HOLDING, context
        assert 0 < plan["threads"] <= 1024 and plan["threads"] % plan["lanes"] == 0, context
        assert plan["slots"] > 0, context
        assert plan["threads"] <= 256 or "columns" not in schedule, context
        assert plan["shared_bytes"] + KB <= device["shared_bytes_per_block"], context
        if schedule in HOLDING[:-1]:
            held = plan["parts"] * plan["lanes"] * plan["slots"]
            assert held >= shape[1] // plan["pack"], context
        if schedule in ("warp", "block", "block_cluster"):
            is_typed = plan["variant"] in TYPED
            assert plan["slots"] <= (6 if is_typed else 32 // plan["pack"]), context
            assert plan["variant"] not in TYPED[1:] or plan["threads"] <= 256, context
        if schedule in HOLDING:
            assert plan["threads"] % 32 == 0, context
        if schedule.startswith("stream") or schedule == "two_pass":
            is_part_of_a_warp = plan["parts"] == 1 and 32 % plan["lanes"] == 0
            assert is_part_of_a_warp or plan["lanes"] == plan["threads"] <= 256, context
            assert plan["threads"] % 32 == 0, context
        if call["phase"] == "finish":
            continue
        if "cluster" in schedule:
            assert 1 < plan["parts"] <= device["max_cluster_blocks"], context
        elif "two_pass" in schedule:
            words = (plan["parts"] + 1) * SUMMARY_WORDS[call["op"]]
            assert plan["parts"] > 1 and words <= call["scratch_words"], context
        elif schedule == "split":
            words = (plan["parts"] + 1) * SUMMARY_WORDS[call["op"]] + 1
            assert words <= call["scratch_words"], context
            assert plan["parts"] <= _sure_to_be_resident(plan, device), context
        else:
            assert plan["parts"] == 1, context


def test_every_schedule_is_chosen_for_some_shape():
    chosen = {plan["schedule"] for _, _, plan in _plans({}, "float32", [])}
    assert chosen == set(native.cuda_schedules) - {"online"}


@pytest.mark.parametrize("schedule", native.cuda_schedules)
def test_the_shapes_that_are_forced_on_a_gpu_fit_every_op(schedule):
    for shape, (op, declared), dtype, options in itertools.product(
        SHAPES[schedule],
        native.row_ops().items(),
        ["float32", "bfloat16"],
        [[], ["scale"], ["where"], ["bias"], ["softcap"], ["softcap", "where"]],
    ):
        for phase in declared["phases"]:
            call = {"op": op, "phase": phase, "options": options, "schedule": schedule}
            plan = native.plan_cuda((*shape, 1)[:3], dtype, scratch_words=512, device={}, **call)
            assert plan["refusal"] is None, (shape, dtype, call)


@pytest.mark.parametrize("op", ["softmax", "softmax_grad"])
@pytest.mark.parametrize("shape", [(1, 256, 500001), (1, 3043, 41350), (1024, 21845, 3)])
def test_another_axis_keeps_whole_packs_whatever_follows_it(shape, op):
    assert native.plan_cuda(shape, "bfloat16", op=op, device={})["pack"] == 8


@pytest.mark.parametrize("op", ["softmax", "softmax_grad"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_short_rows_along_another_axis_get_a_plain_kernel(dtype, op):
    plan = native.plan_cuda((1, 6, 18175317), dtype, op=op, device={})
    assert (plan["schedule"], plan["variant"]) == ("span", "plain")


@pytest.mark.parametrize("width", range(100_000, 210_000, 7001))
def test_a_multiprocessor_has_registers_for_the_blocks_whose_parts_fit(width):
    """In a kernel that is not typed, that is 768 threads."""
    call = {"op": "softmax_grad", "options": ["where"], "device": {}}
    plan = native.plan_cuda((1000, width, 1), "float32", **call)
    if plan["schedule"] == "cluster":
        assert min(228 * KB // (plan["shared_bytes"] + 2 * KB), 3) * plan["threads"] <= 768
    else:
        assert plan["schedule"] == "block_cluster"


@pytest.mark.parametrize(
    ("op", "phase", "options", "shape", "schedule", "variant"),
    [
        ("softmax", "whole", ["scale"], (295424, 577, 1), "warp", "scaled"),
        ("softmax", "whole", ["scale"], (2048, 128256, 1), "cluster", "scaled"),
        ("softmax", "whole", ["lengths", "fill"], (98304, 1024, 1), "warp", "typed_masked"),
        ("softmax", "whole", ["lengths", "row_data"], (98304, 1024, 1), "warp", "masked"),
        ("softmax", "whole", ["bias"], (32768, 4096, 1), "block", "typed_biased"),
        ("softmax", "whole", ["bias", "where"], (32768, 4096, 1), "block", "biased"),
        ("softmax", "whole", ["softcap"], (32768, 4096, 1), "block", "typed_capped"),
        ("softmax", "whole", ["softcap", "where"], (9999, 640, 1), "warp", "typed_capped_masked"),
        ("softmax", "whole", ["where"], (2048, 128256, 1), "block_cluster", "typed_masked"),
        ("softmax_grad", "whole", ["where"], (2048, 128256, 1), "cluster", "typed_masked"),
        ("loss", "summarise", ["softcap"], (8192, 256128, 1), "stream", "typed_capped"),
        ("loss_grad", "finish", ["softcap"], (8192, 256128, 1), "stream", "typed_capped"),
        ("loss", "whole", [], (2048, 256000, 1), "cluster", "plain"),
        ("kl", "summarise", [], (4096, 128256, 1), "stream", "plain"),
        ("loss_grad", "whole", [], (4096, 128256, 1), "stream", "capped"),
        ("loss", "summarise", [], (16, 19, 262144), "columns", "plain"),
    ],
)
def test_the_calls_of_real_models_get_a_specialised_kernel(
    op, phase, options, shape, schedule, variant
):
    plan = native.plan_cuda(shape, "bfloat16", op=op, phase=phase, options=options, device={})
    assert (plan["schedule"], plan["variant"]) == (schedule, variant)


@pytest.mark.parametrize(("schedule", "variant"), [("block", "scaled"), ("two_pass", "general")])
def test_a_float32_result_gets_a_scaled_kernel_only_where_one_writes_it(schedule, variant):
    call = {"out_dtype": "float32", "schedule": schedule, "scratch_words": 512, "device": {}}
    plan = native.plan_cuda((7, 4096, 1), "bfloat16", **call)
    assert (plan["variant"], plan["pack"]) == (variant, 4)


@pytest.mark.parametrize(
    ("op", "phase", "inputs"),
    [("loss", "summarise", 1), ("kl", "summarise", 2), ("kl_grad", "finish", 2)],
)
@pytest.mark.parametrize("shape", [(1, 2**20), (900, 60000), (10**6, 64)])
def test_a_plain_streaming_block_has_room_for_two_turns_of_packs(op, phase, inputs, shape):
    plan = native.plan_cuda((*shape, 1), "bfloat16", op=op, phase=phase, device={})
    assert plan["shared_bytes"] == 2 * plan["threads"] * plan["slots"] * inputs * 16


@pytest.mark.parametrize(
    ("phase", "op", "shape"),
    [
        ("summarise", "loss", (570, 168064)),
        ("summarise", "loss", (900, 60672)),
        ("summarise", "entropy", (2600, 20897)),
        ("finish", "loss_grad", (64, 151936)),
    ],
)
def test_a_streamed_call_takes_one_wave_rather_than_a_second_that_is_not_full(phase, op, shape):
    plan = native.plan_cuda((*shape, 1), "bfloat16", op=op, phase=phase, device={})
    blocks = shape[0] * plan["parts"] * plan["lanes"] / plan["threads"]
    assert 0.5 < blocks / _sure_to_be_resident(plan, DEVICES["H100"]) <= 1


@pytest.mark.parametrize("threads", [32, 256, 1024])
def test_block_size_forces_the_online_kernel(threads):
    plan = native.plan_cuda((64, 4096, 1), "float16", block_size=threads, device={})
    assert (plan["schedule"], plan["threads"]) == ("online", threads)


@pytest.mark.parametrize(("options", "schedule"), [([], "split"), (["scale"], "two_pass")])
def test_one_long_row_uses_the_whole_gpu(options, schedule):
    shape = (1, 2**26, 1)
    plan = native.plan_cuda(shape, "float32", options=options, scratch_words=16384, device={})
    assert plan["schedule"] == schedule and plan["parts"] >= 132


@pytest.mark.parametrize("options", [[], ["where", "scale"], ["softcap", "bias"]])
@pytest.mark.parametrize("name", DEVICES)
def test_short_rows_have_no_use_for_scratch(name, options):
    for (op, phase), rows, (dtype, size) in itertools.product(
        CALLS, [1, 7, 100_000], [("float32", 4), ("bfloat16", 2)]
    ):
        width = (SMALLEST_SPLIT_ROW - 1) // (size * len(native.row_ops()[op]["inputs"]))
        call = {"op": op, "phase": phase, "options": options, "device": DEVICES[name]}
        plans = [
            native.plan_cuda((rows, width, 1), dtype, scratch_words=n, **call) for n in (0, 99)
        ]
        assert plans[0] == plans[1], (rows, dtype, call)


def test_without_scratch_no_row_is_split():
    for shape in [(1, 2**26, 1), (1, 2**20, 64)]:
        assert "cluster" in native.plan_cuda(shape, "float32", device={})["schedule"]


@pytest.mark.parametrize(
    ("schedule", "shape", "cause"),
    [
        ("warp", (2, 50257, 1), "too wide"),
        ("span", (2, 50257, 1), "too wide"),
        ("staged", (2, 64, 64), "last axis"),
        ("columns", (2, 64, 1), "last axis"),
        ("split", (2, 50257, 1), "scratch"),
        ("two_pass", (2, 50257, 1), "scratch"),
    ],
)
def test_a_forced_schedule_that_cannot_run_says_why(schedule, shape, cause):
    assert cause in native.plan_cuda(shape, "float32", schedule=schedule, device={})["refusal"]
