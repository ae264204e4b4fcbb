"""cross_entropy's labels and options, against float64 and against optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_softmax
from support import (
    DTYPES,
    assert_close,
    assert_gradient_close,
    oracle,
    random_mask,
    random_values,
    run_on,
)
from support.checks import check, over, random_labels

pytestmark = over("cross_entropy")

SHAPE = (3, 4, 37)
LOGITS = random_values(SHAPE)
LABELS = random_labels(SHAPE).astype(np.int32)


def mask_that_keeps(labels, classes):
    return random_mask((*labels.shape, classes)) | (np.arange(classes) == labels[..., None])


def every_option(shape):
    labels = random_labels(shape).astype(np.int32)
    labels.flat[1] = -100
    return {
        "labels": labels,
        "where": mask_that_keeps(labels, shape[-1]),
        "ignore_index": -100,
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "scale": 1 + random_values((*shape[:-1], 1), seed=1, spread=0.2),
        "softcap": 5.0,
    }


ALONE = {
    "where": {"where": mask_that_keeps(LABELS, 37)},
    "where on the classes": {"where": np.isin(np.arange(37), LABELS)},
    "ignore_index a class": {"ignore_index": int(LABELS[0, 0])},
    "label_smoothing": {"label_smoothing": 0.1},
    "label_smoothing of 1": {"label_smoothing": 1.0},
    "z_loss": {"z_loss": 0.01},
    "a fixed scale": {"scale": 0.5},
    "a traced scale": {"scale": np.array(1.7, np.float32)},
    "a scale a class": {"scale": 1 + random_values((37,), seed=1, spread=0.2)},
    "softcap": {"softcap": 3.0},
    "smoothing under a mask": {"label_smoothing": 0.2, "where": mask_that_keeps(LABELS, 37)},
    "smoothing under a row mask": {"label_smoothing": 0.2, "where": random_mask((3, 4, 1))},
}


@pytest.mark.parametrize("option", ALONE)
def test_each_option_alone(name, backend, option):
    check(name, backend, LOGITS, labels=LABELS, **ALONE[option])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [SHAPE, (3, 50257)], ids=str)
def test_all_options_together(name, backend, shape, dtype):
    check(name, backend, random_values(shape, dtype), **every_option(shape))


@pytest.mark.parametrize("axis", [0, -2, (1, 2), (2, 0)], ids=str)
def test_axes(name, backend, axis):
    check(name, backend, LOGITS, axis=axis, label_smoothing=0.1, z_loss=0.01)


def test_a_single_example(name, backend):
    check(name, backend, LOGITS[0, 0], labels=np.array(36, np.int32))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_label_in_every_place(name, backend, dtype):
    check(name, backend, random_values((131, 131), dtype), labels=np.arange(131, dtype=np.int32))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint32"])
def test_labels_of_any_integer_type(name, backend, dtype):
    # 156 is -100 wrapped to 8 bits, and there are more classes than 8 bits count.
    labels = np.array([0, 127, 156 if dtype != "int8" else -100, 5], dtype)
    check(name, backend, random_values((4, 300)), labels=labels, ignore_index=-100)


def test_an_ignored_row_gives_zeros_whatever_it_holds(name, backend):
    x, options = random_values((4, 37)), every_option((4, 37))
    x[1] = np.resize([np.nan, np.inf, -np.inf], 37)
    loss, gradients = check(name, backend, x, cotangent=[1, np.nan, 2, 3], **options)
    assert loss[1] == 0
    assert np.all(gradients["x"][1] == 0)
    assert gradients["scale"][1] == 0


@pytest.mark.parametrize("label_smoothing", [0.0, 1.0])
def test_a_label_out_of_range_gives_nan_in_its_own_row(name, backend, label_smoothing):
    labels = np.int32([-1, 0, 37, 36, 2**31 - 1, -(2**31), -100])
    x = random_values((7, 37))
    loss, _ = check(name, backend, x, labels=labels, label_smoothing=label_smoothing)
    assert np.isnan(loss).tolist() == [True, False, True, False, True, True, True]


@pytest.mark.parametrize("rows", [1, 4, 3000])
def test_a_label_out_of_range_gives_nan_with_no_gradient_asked(name, backend, rows):
    x, labels = random_values((rows, 37)), np.resize(np.int32([-1, 37, 3, -5]), rows)
    loss, _ = check(name, backend, x, labels=labels, wrt=())
    assert np.array_equal(np.isnan(loss), labels != 3)
    assert np.isnan(jax_softmax.cross_entropy(x[0], -1, backend=backend))


def test_a_64_bit_label_does_not_wrap_into_range(name, backend):
    with jax.enable_x64():
        loss, _ = check(name, backend, LOGITS[0], labels=np.int64([2**32, 2**32 + 1, 3, -(2**32)]))
    assert np.isnan(loss).tolist() == [True, True, False, True]


def test_garbage_behind_the_mask_is_ignored(name, backend):
    options = every_option(SHAPE)
    x = np.where(options["where"], LOGITS, np.resize(np.float32([np.nan, np.inf, -np.inf]), SHAPE))
    loss, gradients = check(name, backend, x, **options)
    assert all(np.isfinite(array).all() for array in (loss, *gradients.values()))


def test_a_class_of_minus_infinity_costs_only_its_own_label(name, backend):
    x = random_values((2, 37))
    x[:, 5] = -np.inf
    loss, gradients = check(name, backend, x, labels=np.int32([4, 5]))
    assert np.isfinite(loss[0])
    assert loss[1] == np.inf
    assert np.isfinite(gradients["x"]).all()


@pytest.mark.parametrize(
    "options",
    [{}, {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0, "scale": np.float32([[2]] * 4)}],
    ids=["plain", "options"],
)
def test_a_masked_label_is_infinitely_unlikely(name, backend, options):
    x, labels, where = random_values((4, 37)), np.int32([4, 5, 5, 5]), np.arange(37) != 5
    x[1, 5], x[2, 5], x[3, 0] = 20, np.nan, np.nan
    loss, gradients = check(name, backend, x, labels=labels, where=where, **options)
    np.testing.assert_array_equal(loss[1:], [np.inf, np.inf, np.nan])
    assert not any(gradient[1:3].any() for gradient in gradients.values())


def test_a_masked_label_has_no_weight_under_full_smoothing(name, backend):
    x, where = random_values((37, 2)), np.arange(37)[:, None] != 5
    loss, _ = check(
        name, backend, x, axis=0, labels=np.int32([4, 5]), where=where, label_smoothing=1.0
    )
    assert np.isfinite(loss).all()


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.parametrize("spec", [jax.P("x", None), jax.P(None, "x")], ids=["rows", "classes"])
@pytest.mark.parametrize("rows", [1, 4])
def test_a_masked_label_on_a_mesh(name, backend, kind, spec, rows):
    x, labels = random_values((4, 4096)), np.int32([0, 5, 4001, 4002])
    where = np.tile(~np.isin(np.arange(4096), [5, 4001]), (rows, 1))
    specs = spec, jax.P(spec[0]), spec if rows > 1 else jax.P(None, spec[1])
    devices = jax.devices("cpu" if backend == "xla" else backend)
    axis_type = getattr(jax.sharding.AxisType, "Auto" if kind == "Auto" else "Explicit")

    def loss(x, labels, where, axis_name=None):
        return jax_softmax.cross_entropy(x, labels, -1, where, axis_name=axis_name, backend=backend)

    with jax.set_mesh(jax.make_mesh((len(devices),), ("x",), (axis_type,), devices=devices)):
        if kind == "Manual":
            loss = jax.shard_map(functools.partial(loss, axis_name=spec[1]), out_specs=specs[1])
        found = jax.jit(loss)(*jax.device_put((x, labels, where), specs))
    assert_close(found, oracle.cross_entropy(x, labels, where=where), log_form=True)
    assert np.isinf(found).tolist() == [False, True, True, False]


def test_a_mask_that_fits_the_rows_and_the_classes_is_refused(name, backend):
    x, labels, mask = random_values((4, 4)), np.int32([0, 1, 1, 3]), np.arange(4) != 2
    with pytest.raises(ValueError, match=r"where.reshape\(4, 1\).*where.reshape\(1, 4\)"):
        jax_softmax.cross_entropy(x, labels, where=mask, backend=backend)
    by_rows, _ = check(name, backend, x, labels=labels, where=mask.reshape(4, 1))
    by_classes, _ = check(name, backend, x, labels=labels, where=mask.reshape(1, 4))
    assert by_rows[2] == 0 < by_classes[2]
    # Along the first axis the two readings agree.
    found = jax_softmax.cross_entropy(x.T, labels, 0, mask, backend=backend)
    assert_close(found, by_rows, log_form=True)


@pytest.mark.optimised
def test_a_confident_prediction_keeps_its_small_loss(name, backend):
    x = np.float32([[5000, 4992, 4990], [-5000, -5008, -5010]])
    check(name, backend, x, labels=np.int32([0, 0]))


def test_no_examples_and_no_classes(name, backend):
    loss = functools.partial(jax_softmax.cross_entropy, ignore_index=-1, backend=backend)
    np.testing.assert_array_equal(loss(LOGITS[:0], LABELS[:0]), np.zeros((0, 4), "f4"), strict=True)
    no_classes = loss(np.zeros((2, 0), np.float32), np.int32([0, -1]))
    np.testing.assert_array_equal(no_classes, np.float32([np.nan, 0]), strict=True)


def assert_same_loss(backend, ours, theirs):
    def value_and_gradient(function, x):
        loss, pullback = jax.vjp(function, x)
        return loss, pullback(jnp.asarray(random_values(loss.shape), loss.dtype))[0]

    loss, gradient = run_on(backend, functools.partial(value_and_gradient, ours), LOGITS)
    with jax.enable_x64():
        expected = jax.jit(functools.partial(value_and_gradient, theirs))(np.float64(LOGITS))
    assert_close(loss, expected[0], log_form=True)
    assert_gradient_close(gradient, expected[1])


@pytest.mark.parametrize(
    ("axis", "where"),
    [
        (-1, None),
        (1, None),
        ((2, 0), None),
        (-1, mask_that_keeps(LABELS, 37) & random_mask((3, 4, 1))),
        (-1, random_mask((3, 4))),
        (1, random_mask((3, 37))),
    ],
    ids=["plain", "axis", "axes", "class mask", "example mask", "example mask and axis"],
)
def test_a_drop_in_for_optax(name, backend, axis, where):
    optax = pytest.importorskip("optax")
    arguments = (random_labels(SHAPE, axis).astype(np.int32), axis, where)
    assert_same_loss(
        backend,
        lambda x: jax_softmax.cross_entropy(x, *arguments, backend=backend),
        lambda x: optax.softmax_cross_entropy_with_integer_labels(x, *arguments),
    )


def test_label_smoothing_is_that_of_optax(name, backend):
    optax = pytest.importorskip("optax")
    assert_same_loss(
        backend,
        lambda x: jax_softmax.cross_entropy(x, LABELS, label_smoothing=0.1, backend=backend),
        lambda x: optax.softmax_cross_entropy(x, optax.smooth_labels(np.eye(37)[LABELS], 0.1)),
    )
