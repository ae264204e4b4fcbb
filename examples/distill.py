"""Distils one GPT-2 into another on your text, and prints the falling divergence.

    python examples/distill.py README.md
    python examples/distill.py notes.txt --steps 20 --temperature 2

It needs the `examples` extra. The two models must share a tokenizer.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from jax import Array

import gpt2_model
import jax_softmax
from command_line import parser_for, run_script
from gpt2 import Model, pretrained_model
from gpt2_model import Params


def distil(
    teacher: Model,
    student: Model,
    tokens: Array,
    steps: int,
    temperature: float = 1.0,
    learning_rate: float = 2e-5,
) -> Iterator[tuple[Array, Array]]:
    """Yields the mean divergence from the teacher, and the student's entropy, before each step."""
    if teacher.config.vocabulary != student.config.vocabulary:
        sizes = f"{teacher.config.vocabulary} and {student.config.vocabulary}"
        raise ValueError(f"the models' vocabularies differ: {sizes}")
    optimizer = optax.adam(learning_rate)

    def loss(params: Params, targets: Array) -> tuple[Array, Array]:
        logits = gpt2_model.all_logits(params, tokens, student.config)
        divergence = jax_softmax.kl_divergence(targets, logits, temperature=temperature)
        return divergence.mean(), jax_softmax.entropy(logits).mean()

    @jax.jit
    def step(params: Params, state: optax.OptState, targets: Array) -> tuple:
        figures, gradients = jax.value_and_grad(loss, has_aux=True)(params, targets)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, figures

    targets = gpt2_model.all_logits(teacher.params, tokens, teacher.config)
    params, state = student.params, optimizer.init(student.params)
    for _ in range(steps):
        params, state, figures = step(params, state, targets)
        yield figures


def make_parser() -> argparse.ArgumentParser:
    parser = parser_for(__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    where = "a Hugging Face repository or a folder (default: %(default)s)"
    parser.add_argument("--teacher", default="openai-community/gpt2", help=where)
    parser.add_argument("--student", default="distilbert/distilgpt2", help=where)
    parser.add_argument("--tokens", type=int, default=128, help="how many of the text's to use")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--learning-rate", type=float, default=2e-5, help="Adam's")
    return parser


def run(args: argparse.Namespace) -> None:
    for name in "tokens", "steps", "temperature", "learning_rate":
        if not getattr(args, name) > 0:
            raise ValueError(f"--{name.replace('_', '-')} must be above 0")
    text = args.text.read_text(encoding="utf-8")
    if not text:
        raise ValueError(f"{args.text} is empty")
    teacher, student = pretrained_model(args.teacher), pretrained_model(args.student)
    tokens = jnp.array(student.encode(text)[: args.tokens], jnp.int32)
    steps = distil(teacher, student, tokens, args.steps, args.temperature, args.learning_rate)
    for number, (divergence, entropy) in enumerate(steps, 1):
        print(f"Step {number}: KL {divergence:.4f}, entropy {entropy:.4f}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    run_script(run, make_parser(), argv)


if __name__ == "__main__":
    main()
