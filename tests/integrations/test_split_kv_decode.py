"""The split-KV example equals unsplit attention."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import split_kv_decode
from support import assert_gradient_close, custom_calls, oracle, random_values, run_on

QUERY = random_values((4, 1, 6, 8), spread=1)
KEYS, VALUES = random_values((2, 4, 40, 2, 8), seed=1)
LENGTHS = np.int32([40, 17, 1, 0])


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def unsplit(keys, values, lengths):
    keys, values = (np.repeat(x.astype(np.float64), 3, axis=2) for x in (keys, values))
    scores = np.einsum("bhd,bkhd->bhk", QUERY[:, 0], keys) / np.sqrt(8)
    weights = oracle.softmax(scores, lengths=lengths[:, None])
    return np.einsum("bhk,bkhd->bhd", weights, values)[:, None]


@pytest.mark.backends("cpu", "cuda")
def test_a_shared_prefix_equals_a_copy_for_each_sequence(backend):
    prefix = tuple(random_values((2, 5, 2, 8), seed=2))
    args = QUERY, prefix, (KEYS, VALUES), LENGTHS
    assert "jax_softmax_merge_v1" in custom_calls(split_kv_decode.with_shared_prefix.lower(*args))
    output = run_on(backend, split_kv_decode.with_shared_prefix, *args)
    whole = (np.hstack([[start] * 4, rest]) for start, rest in zip(*args[1:3], strict=True))
    assert_gradient_close(output, unsplit(*whole, LENGTHS + 5))


@pytest.mark.usefixtures("on_the_cpu")
def test_a_ragged_cache_stays_on_its_devices():
    mesh = jax.make_mesh((4,), ("keys",), (AxisType.Auto,), devices=jax.devices("cpu"))
    cache = jax.device_put((KEYS, VALUES), jax.NamedSharding(mesh, jax.P(None, "keys")))
    program = split_kv_decode.over_devices.lower(QUERY, cache, LENGTHS, mesh).compile()
    gathered = re.findall(r"f32\[([\d,]+)\]\S* all-gather", program.as_text())
    assert gathered
    assert all(np.prod([*map(int, sizes.split(","))]) <= 4 * QUERY.size for sizes in gathered)
    output = program(QUERY, cache, LENGTHS)
    assert_gradient_close(output, unsplit(KEYS, VALUES, LENGTHS))
    assert not np.any(output[-1])


def test_the_script_reports_no_difference(capsys):
    split_kv_decode.main()
    differences = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(differences) == 2
    assert max(differences) < 2e-5
