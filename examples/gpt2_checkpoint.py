"""Reads a GPT-2 in Hugging Face's format, from the hub or from a folder."""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from huggingface_hub import snapshot_download
from safetensors import safe_open
from tokenizers import Tokenizer

from gpt2_model import Config, Params, parameter_shapes

FILES = ("config.json", "model.safetensors", "tokenizer.json")

# Variants that gpt2_model does not implement would load cleanly and give wrong text.
REQUIRED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def load(model: str) -> tuple[Params, Config, Any]:
    """The parameters, configuration and tokenizer in a folder, or in a repository on the hub."""
    folder = Path(model) if Path(model).is_dir() else _download(model)
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise ValueError(f"{model} has no {', '.join(missing)}")
    config = _read_config(folder / "config.json")
    params = _read_params(folder / "model.safetensors", config)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # From version 1 of the library, only a compiled tokenizer can encode and decode.
    return params, config, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _download(repository: str) -> Path:
    try:
        return Path(snapshot_download(repository, allow_patterns=list(FILES)))
    except (OSError, ValueError) as error:
        raise OSError(
            f"{repository} is not a folder, and downloading it failed: {error}"
        ) from error


def _read_config(path: Path) -> Config:
    settings = json.loads(path.read_text(encoding="utf-8"))
    for name, required in REQUIRED_SETTINGS.items():
        if settings.get(name, required) != required:
            raise ValueError(f"{path} sets {name} to {settings[name]!r}, expected {required!r}")
    try:
        return Config(
            vocabulary=settings["vocab_size"],
            context=settings["n_positions"],
            width=settings["n_embd"],
            heads=settings["n_head"],
            layers=settings["n_layer"],
            epsilon=settings["layer_norm_epsilon"],
        )
    except KeyError as name:
        raise ValueError(f"{path} does not set {name}") from None


def _read_params(path: Path, config: Config) -> Params:
    params = {}
    with safe_open(path, framework="numpy") as file:
        stored_names = file.keys()
        stored = {name.removeprefix("transformer."): name for name in stored_names}
        for name, shape in parameter_shapes(config).items():
            if name not in stored:
                raise ValueError(f"{path} has no tensor {name}")
            params[name] = jnp.asarray(file.get_tensor(stored[name]), jnp.float32)
            if params[name].shape != shape:
                raise ValueError(f"{name} in {path} is {params[name].shape}, expected {shape}")
    return params
