"""The GPT-2 example, on jax_softmax beside stock JAX."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpt2
import gpt2_model
import jax_softmax
from gpt2_model import OURS, STOCK, Config
from support import assert_close, assert_gradient_close, backend_of, custom_calls, random_values

TINY = Config(vocabulary=301, context=16, width=16, heads=2, layers=2)
TOKENS = np.random.default_rng(0).integers(TINY.vocabulary, size=(2, 9), dtype=np.int32)
# Far from the usual small weights, under which attention is uniform and hides its mistakes.
PARAMS = {
    name: random_values(shape, seed=seed, spread=0.4)
    for seed, (name, shape) in enumerate(gpt2_model.parameter_shapes(TINY).items())
}


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def flatten(params):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


@pytest.mark.backends("cpu", "cuda")
def test_logits_equal_stock(backend):
    ours, stock = (gpt2_model.all_logits.lower(PARAMS, TOKENS, TINY, ops) for ops in (OURS, STOCK))
    assert (backend_of(ours), backend_of(stock)) == ("native", "xla")
    assert_close(*(jax.nn.softmax(x.compile()(PARAMS, TOKENS)) for x in (ours, stock)))


@pytest.mark.backends("cpu", "cuda")
def test_a_training_step_equals_stock_and_lowers_the_loss(backend):
    pytest.importorskip("optax", reason="the stock loss needs optax")
    lowered = gpt2_model.train_step.lower(PARAMS, TOKENS, TINY, OURS, 0.5)
    assert "jax_softmax_rows_v1" in custom_calls(lowered)
    step = lowered.compile()
    params, loss = step(PARAMS, TOKENS, 0.5)
    stock_params, stock_loss = gpt2_model.train_step(PARAMS, TOKENS, TINY, STOCK, 0.5)
    assert_close(loss, stock_loss, log_form=True)
    assert_gradient_close(*(flatten(p) - flatten(PARAMS) for p in (params, stock_params)))
    assert step(params, TOKENS, 0.5)[1] < loss


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize(("ops", "count"), [(OURS, 11), (STOCK, 11), (OURS, 1), (OURS, 0)])
def test_greedy_tokens_from_the_cache_are_those_of_the_whole_text(backend, ops, count):
    tokens = gpt2_model.generate(PARAMS, TOKENS[:, :5], count, TINY, ops)
    np.testing.assert_array_equal(tokens[:, :5], TOKENS[:, :5])
    logits = gpt2_model.all_logits(PARAMS, np.pad(tokens, [(0, 0), (0, 11 - count)]), TINY, STOCK)
    np.testing.assert_array_equal(tokens[:, 5:], np.argmax(logits[:, 4 : 4 + count], axis=-1))


@pytest.mark.backends("cpu", "cuda")
def test_sampling_follows_the_seed_and_narrows_to_greedy(backend):
    def generate(**options):
        return gpt2_model.generate(PARAMS, TOKENS[:, :5], 4, TINY, **options).tolist()

    assert generate(temperature=2.0) == generate(temperature=2.0)
    assert generate(temperature=2.0) != generate(temperature=2.0, seed=1)
    assert generate(temperature=2.0, top_p=1e-6) == generate(temperature=1e-6) == generate()
    assert generate(temperature=2.0, top_k=1) == generate(temperature=2.0, min_p=1.0) == generate()


@pytest.mark.parametrize("filters", [{"top_p": 0.7}, {"top_k": 3, "top_p": 0.9, "min_p": 0.4}])
def test_the_stock_sampler_has_the_same_filters(filters):
    logits = np.tile(np.log(np.float32([0.15, 0.5, 0.05, 0.3])), (10000, 1))
    draws = jax.jit(lambda key: STOCK.sample(key, logits, **filters))(jax.random.key(0))
    shares = np.bincount(draws, minlength=4) / len(draws)
    np.testing.assert_allclose(shares, [0, 0.625, 0, 0.375], rtol=0.05)


@pytest.mark.parametrize(
    ("length", "count", "options", "message"),
    [
        (0, 1, {}, "at least one token"),
        (5, -1, {}, "number of new tokens"),
        (9, 8, {}, "context of 16"),
        (5, 1, {"temperature": -1.0}, "temperature"),
        (5, 1, {"top_p": 0.0}, "top_p"),
        (5, 1, {"min_p": 2.0}, "min_p"),
    ],
)
def test_generate_refuses(length, count, options, message):
    with pytest.raises(ValueError, match=message):
        gpt2_model.generate(PARAMS, TOKENS[:, :length], count, TINY, **options)


@pytest.mark.backends("cpu", "cuda")
def test_the_command_line_with_random_weights(backend, monkeypatch, capsys):
    monkeypatch.setattr(gpt2, "Config", lambda: dataclasses.replace(TINY, layers=1))
    # On AVX2, jaxlib 0.12.1 aborts on this tiny model's bfloat16 transposes, even with --stock.
    dtype = "bfloat16" if backend == "cuda" else "float32"
    gpt2.main(["abc", "--random-weights", "--tokens=2", "--train-steps=1", f"--dtype={dtype}"])
    step, heading, *likeliest, tokens = capsys.readouterr().out.splitlines()
    assert float(step.split()[-1]) == pytest.approx(np.log(TINY.vocabulary), rel=0.05)
    assert (heading, len(likeliest)) == ("Likeliest next tokens:", 5)
    assert json.loads(tokens)[:3] == list(b"abc")
    assert len(json.loads(tokens)) == 5


@pytest.fixture
def folder(checkpoint, tmp_path):
    from safetensors.numpy import save_file

    settings = {"vocab_size": 301, "n_positions": 16, "n_embd": 16, "n_head": 2, "n_layer": 2}
    (tmp_path / "config.json").write_text(json.dumps({**settings, "layer_norm_epsilon": 1e-5}))
    save_file({f"transformer.{k}": v for k, v in PARAMS.items()}, tmp_path / "model.safetensors")
    vocabulary = {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": vocabulary}))
    return tmp_path


def test_a_folder_loads(folder):
    model = gpt2.pretrained_model(str(folder))
    assert model.config == TINY
    assert model.encode("ba") == [1, 0]
    np.testing.assert_array_equal(flatten(model.params), flatten(PARAMS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation_function": "relu"}, "sets activation_function to 'relu'"),
        ({"n_layer": 3}, "has no tensor h.2.ln_1.weight"),
        ({"vocab_size": 300}, "expected (300, 16)"),
        (None, "has no config.json"),
    ],
)
def test_a_wrong_folder_is_explained(folder, change, message, capsys):
    path = folder / "config.json"
    if change is None:
        path.unlink()
    else:
        path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    with pytest.raises(SystemExit, match="2"):
        gpt2.main(["--model", str(folder)])
    assert message in capsys.readouterr().err


@pytest.fixture
def distilgpt2(pretrained):
    return pretrained("distilbert/distilgpt2")


@pytest.mark.backends("cpu", "cuda")
def test_distilgpt2_has_the_greedy_text_and_the_loss_of_stock(backend, distilgpt2):
    prompt = jnp.array(distilgpt2.encode("Monday, Tuesday, Wednesday,"))
    ours, stock = (
        distilgpt2.decode(
            gpt2_model.generate(distilgpt2.params, prompt, 10, distilgpt2.config, ops).tolist()
        )
        for ops in (OURS, STOCK)
    )
    assert ours == stock
    assert ours.startswith("Monday, Tuesday, Wednesday, Thursday, Friday,")
    pytest.importorskip("optax", reason="the stock loss needs optax")
    loss = jax.jit(gpt2_model.loss, static_argnums=(2, 3))
    losses = (loss(distilgpt2.params, prompt, distilgpt2.config, ops) for ops in (OURS, STOCK))
    np.testing.assert_allclose(*losses, rtol=1e-5)


@pytest.mark.optimised
@pytest.mark.backends("cpu", "cuda")
def test_stock_distilgpt2_trains_through_fuse_along_the_same_curve(
    backend, distilgpt2, monkeypatch
):
    pytest.importorskip("optax", reason="the stock loss needs optax")
    # Planned for a GPU, so short a text would be left to XLA.
    monkeypatch.setattr(jax_softmax, "fuse", functools.partial(jax_softmax.fuse, platform="cpu"))
    tokens = jnp.array(distilgpt2.encode("Roses are red, violets are blue, and the ferry is late."))

    def curve(fuse):
        params, config = distilgpt2.params, distilgpt2.config
        lowered = gpt2_model.train_step.lower(params, tokens, config, STOCK, fuse=fuse)
        assert backend_of(lowered) == ("native" if fuse else "xla")
        step, losses = lowered.compile(), []
        for _ in range(3):
            params, loss = step(params, tokens)
            losses.append(float(loss))
        return losses

    fused, stock = curve(True), curve(False)
    assert stock[-1] < 0.9 * stock[0]
    np.testing.assert_allclose(fused, stock, rtol=1e-4)
