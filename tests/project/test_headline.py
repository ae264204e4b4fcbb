"""The models that show fuse off get the attention kernel on a GPU, at their real sizes."""

import dataclasses
import functools

import jax
import pytest

import jax_softmax
from benchmarks.suites import models
from benchmarks.work import Noise
from jax_softmax import __main__ as demonstration

STEPS = [case for case in models.SUITE.all_cases() if case.regime != "generation"]


@pytest.mark.parametrize("case", STEPS, ids=lambda case: case.op)
def test_the_benchmarks_models(case, monkeypatch):
    monkeypatch.setattr(jax_softmax, "fuse", functools.partial(jax_softmax.fuse, platform="gpu"))
    config, shape = models._STEPS[case.op]
    monkeypatch.setitem(models._STEPS, case.op, (dataclasses.replace(config, layers=1), shape))
    work = models.SUITE.work(case)
    kernels = work.note(*jax.eval_shape(lambda: work.operands(Noise()))).split(", ")
    assert "attention" in kernels
    assert "softmax" not in kernels


def test_the_model_of_python_m():
    batch, length, heads, classes, dtype = demonstration._MODELS["cuda"]
    width = heads * demonstration._DEPTH
    shapes = {"embedding": (classes, width), "attention": (width, 3 * width)}
    weights = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
    fused = jax_softmax.fuse(demonstration._model_loss, platform="gpu")
    first, *_ = fused.explain(weights, jax.ShapeDtypeStruct((batch, length), "int32"))
    assert (first.kernel, first.when) == ("attention", "always")
