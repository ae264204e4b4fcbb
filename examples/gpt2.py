"""Runs GPT-2 on jax_softmax: prints a prompt's likeliest next tokens, then continues it.

    python examples/gpt2.py "The capital of France is"
    python examples/gpt2.py "Once upon a time" --temperature 0.8 --top-k 50 --top-p 0.9
    python examples/gpt2.py "Roses are red, violets are blue" --train-steps 5
    python examples/gpt2.py "Roses are red, violets are blue" --train-steps 5 --stock --fuse
    python examples/gpt2.py --random-weights

Real weights need the `examples` extra. Random weights need no download.
"""

import argparse
import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

import gpt2_model
import jax_softmax
from command_line import parser_for, run_script
from gpt2_model import Config, Params


@dataclasses.dataclass(frozen=True)
class Model:
    params: Params
    config: Config
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


def pretrained_model(name: str) -> Model:
    try:
        import gpt2_checkpoint
    except ModuleNotFoundError as error:
        raise OSError(
            f"loading weights needs {error.name}: install the `examples` extra, "
            "or pass --random-weights"
        ) from error
    params, config, tokenizer = gpt2_checkpoint.load(name)
    return Model(params, config, lambda text: list(tokenizer.encode(text).ids), tokenizer.decode)


def random_model(seed: int) -> Model:
    """distilgpt2's shape with no tokenizer: the prompt's bytes go in, token numbers come out."""
    config = Config()
    params = gpt2_model.random_params(jax.random.key(seed), config)
    return Model(params, config, lambda text: list(text.encode()), str)


def make_parser() -> argparse.ArgumentParser:
    parser = parser_for(__doc__)
    parser.add_argument("prompt", nargs="?", default="The quick brown fox jumps over the")
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument(
        "--model", default="distilbert/distilgpt2", help="a Hugging Face repository or a folder"
    )
    weights.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 picks the likeliest")
    parser.add_argument("--top-k", type=int, help="how many of the likeliest tokens to sample from")
    parser.add_argument("--top-p", type=float, help="the probability to sample from")
    parser.add_argument("--min-p", type=float, help="the least probability, over the likeliest's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train-steps", type=int, default=0, help="first train on the prompt")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--stock", action="store_true", help="use jax.nn and optax instead")
    parser.add_argument("--fuse", action="store_true", help="train through jax_softmax.fuse")
    return parser


def run(args: argparse.Namespace) -> None:
    model = random_model(args.seed) if args.random_weights else pretrained_model(args.model)
    params, config = model.params, dataclasses.replace(model.config, dtype=args.dtype)
    ops = gpt2_model.STOCK if args.stock else gpt2_model.OURS
    prompt = jnp.array(model.encode(args.prompt), jnp.int32)

    for step in range(args.train_steps):
        params, loss = gpt2_model.train_step(params, prompt, config, ops, fuse=args.fuse)
        print(f"Step {step + 1}: loss {loss:.4f}")

    sampling = {
        name: vars(args)[name] for name in ("temperature", "top_k", "top_p", "min_p", "seed")
    }
    tokens = gpt2_model.generate(params, prompt, args.tokens, config, ops, **sampling)
    logits = gpt2_model.all_logits(params, prompt, config, ops)[-1]
    probabilities = jax_softmax.softmax(logits, dtype=jnp.float32)

    print("Likeliest next tokens:")
    for probability, token in zip(*jax.lax.top_k(probabilities, 5), strict=True):
        print(f"  {float(probability):8.3%}  {model.decode([int(token)])!r}")
    print(model.decode(tokens.tolist()))


def main(argv: Sequence[str] | None = None) -> None:
    run_script(run, make_parser(), argv)


if __name__ == "__main__":
    main()
