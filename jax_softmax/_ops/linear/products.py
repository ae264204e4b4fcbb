"""One device's results and gradients, a chunk of logits at a time.

It is a `Kernel` so that JAX transposes none of its products, and so that it can suit the platform
and the number of devices, which are known only during lowering.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from jax_softmax._backends.choice import arithmetic_dtype
from jax_softmax._backends.mesh import Arrays, Placement, Types
from jax_softmax._ops.linear import chunks
from jax_softmax._ops.linear.head import Head, needs_loss_scale, weight_name
from jax_softmax._ops.operands import finite_or_zero, one_or_nan
from jax_softmax._primitive.kernel import Kernel
from jax_softmax._primitive.multiplication import weighed

_FACTORS = ("hidden", "kernel", "bias")
# A GPU's products take three times as long on rows that are not whole 16-byte accesses.
_ALIGNED_CLASSES, _PADDED_CLASSES = 8, 128

_Outcome = tuple[Arrays, dict[str, chunks.Term]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Products(Kernel):
    """Gives any of the head's results, and as "d_hidden" and so on their weighted sum's gradients.

    Those of shared operands are wide sums.
    """

    backend: str = "xla"  # The head has its own.
    head: Head
    wanted: tuple[str, ...]
    batch_rank: int = 0

    @property
    def results(self) -> tuple[str, ...]:
        return self.wanted

    @property
    def broadcast(self) -> frozenset[str]:  # type: ignore[override]
        return self.head.shared

    def batched(self) -> Self:
        return dataclasses.replace(self, batch_rank=self.batch_rank + 1)

    def without(self, unused: frozenset[str]) -> Self:
        return dataclasses.replace(self, wanted=tuple(n for n in self.wanted if n not in unused))

    def plain_types(self, types: Types) -> Types | None:
        if self.batch_rank or self.head.axis_names:
            return None
        hidden, wide = types["hidden"], arithmetic_dtype(self.head.logits_dtype(types))

        def of_gradient(name: str) -> Any:
            dtype = types[name].dtype
            if name == "hidden":
                return hidden.update(dtype=_hidden_gradient_dtype(types))
            if name in self.head.shared:
                dtype = wide if name in _FACTORS else arithmetic_dtype(dtype)
            return types[name].update(dtype=dtype)

        each = hidden.update(shape=hidden.shape[:1], dtype=wide)
        return {
            n: each if n in self.head.results else of_gradient(n.removeprefix("d_"))
            for n in self.wanted
        }

    def define(self, operands: Arrays) -> Arrays:
        def whole(operands: Arrays) -> Arrays:
            return self._sweep(self._differentiable_step, operands, unroll=False)

        return self._mapped(whole, self.batch_rank)(operands)

    def lowered(self, operands: Arrays, placement: Placement) -> Arrays:
        # A loop fixes its operands' layouts, so it would copy a transposed embedding. XLA:CPU
        # needs one all the same: it drops the barriers that keep unrolled chunks apart.
        step = functools.partial(self._step, self.head.with_gradients)
        is_gpu, classes = placement.platform == "cuda", operands["kernel"].shape[-1]
        pads = is_gpu and _is_worth_padding(classes, placement.auto_devices)
        sweep = functools.partial(self._sweep, step, unroll=is_gpu, pads=pads)
        grouped = functools.partial(self._in_groups, sweep, placement.auto_devices)
        return self._mapped(grouped, self.batch_rank)(operands)

    def cut(self, operands: Mapping[str, Any], tokens: Any) -> chunks.Chunks:
        token_bytes = operands["kernel"].shape[1] * self.head.logits_dtype(operands).itemsize
        return chunks.cut(tokens, token_bytes, self.head.chunk_size)

    def _mapped(
        self, function: Callable[[Arrays], Arrays], rank: int
    ) -> Callable[[Arrays], Arrays]:
        """Over `rank` leading axes, on which a shared operand may have size 1."""

        def over_one_more(operands: Arrays) -> Arrays:
            shared = self.head.shared
            same = {n: x[0] for n, x in operands.items() if n in shared and x.shape[0] == 1}
            others = {name: x for name, x in operands.items() if name not in same}
            return jax.vmap(lambda others: self._mapped(function, rank - 1)(same | others))(others)

        return over_one_more if rank else function

    def _in_groups(self, sweep: Callable[..., Arrays], devices: int, operands: Arrays) -> Arrays:
        """An Auto mesh does not say which devices split the tokens, so any of them may.

        Each group of tokens has its own chunks and sums, and only their total crosses devices.
        """
        tokens, shared = operands["hidden"].shape[0], self.head.shared
        groups = 1 if jax.export.is_symbolic_dim(tokens) else math.gcd(tokens, devices)
        if groups == 1:
            return sweep(operands)
        if chunks.is_single(self.cut(operands, tokens // groups)):
            return sweep(operands, chunks.Chunks(tokens, tokens, 1))
        grouped = {
            name: jax.lax.broadcast(x, (groups,))  # Gathers a sharded kernel before the loop.
            if name in shared
            else x.reshape(groups, tokens // groups, *x.shape[1:])
            for name, x in operands.items()
        }
        return {
            name: x.sum(0) if name.removeprefix("d_") in shared else jax.lax.collapse(x, 0, 2)
            for name, x in jax.vmap(sweep)(grouped).items()
        }

    def _sweep(
        self,
        step: Any,
        operands: Arrays,
        cut: chunks.Chunks | None = None,
        *,
        unroll: bool,
        pads: bool = False,
    ) -> Arrays:
        shared = {name: x for name, x in operands.items() if name in self.head.shared}
        classes = operands["kernel"].shape[1]
        padded = {"padded_kernel": _padded(operands["kernel"])} if pads else {}
        rows, sums = chunks.sweep(
            lambda chunk, is_new: step(shared | padded | chunk, is_new),
            {name: x for name, x in operands.items() if name not in shared},
            cut or self.cut(operands, operands["hidden"].shape[0]),
            unroll=unroll,
        )
        if pads and "d_kernel" in sums:
            sums["d_kernel"] = sums["d_kernel"][:, :classes]
        return rows | sums

    def _step(self, pullback: Callable[..., Any], chunk: Arrays, is_new: jax.Array) -> _Outcome:
        head, logits = self.head, self.head.logits(chunk)
        moving = [name.removeprefix("d_") for name in self.wanted if name not in head.results]
        if not moving:
            results = head.of_logits(logits, chunk)
            return {name: results[name] for name in self.wanted}, {}
        weighted = (name for name in head.results if weight_name(name) in chunk)
        weights = {name: jnp.where(is_new, chunk[weight_name(name)], 0) for name in weighted}
        own = tuple(name for name in moving if name not in _FACTORS)
        results, gradients = pullback(logits, chunk, weights, own)
        rows, terms = self._through_the_product(chunk, gradients["logits"])
        rows |= {name: results[name] for name in self.wanted if name in results}
        for name in own:
            if name in head.shared:
                wide = arithmetic_dtype(gradients[name].dtype)
                terms[f"d_{name}"] = functools.partial(gradients[name].astype, wide)
            else:
                rows[f"d_{name}"] = gradients[name]
        return rows, terms

    def _through_the_product(self, chunk: Arrays, d_logits: jax.Array) -> _Outcome:
        hidden, kernel = chunk["hidden"], chunk["kernel"]
        wide = arithmetic_dtype(d_logits.dtype)
        product = functools.partial(jnp.einsum, precision=self.head.precision)
        rows: Arrays = {}
        terms: dict[str, chunks.Term] = {}
        if "d_bias" in self.wanted:
            terms["d_bias"] = functools.partial(d_logits.sum, 0, wide)
        d_logits = d_logits.astype(kernel.dtype)
        if "padded_kernel" in chunk:
            kernel, d_logits = chunk["padded_kernel"], _padded(d_logits)
        if "d_hidden" in self.wanted:
            dtype = _hidden_gradient_dtype(chunk)
            rows["d_hidden"] = product("tc,fc->tf", d_logits, kernel).astype(dtype)
        if "d_kernel" in self.wanted:
            # Padding may hold anything. A token that counts still shows its NaN in `d_logits`.
            finite = finite_or_zero(hidden).astype(kernel.dtype)
            terms["d_kernel"] = lambda: product(
                "tf,tc->fc", finite, d_logits, preferred_element_type=wide
            )
        return rows, terms

    def _differentiable_step(self, chunk: Arrays, is_new: jax.Array) -> _Outcome:
        """Under further derivatives, 0 times a token's NaN would reach every sum.

        So such a token is computed on harmless operands, and its weight carries the NaN.
        """
        head, weights = self.head, set(map(weight_name, self.head.results))
        fixed = jax.lax.stop_gradient({n: x for n, x in chunk.items() if n not in weights})
        found = head.of_logits(head.logits(fixed), fixed)
        has_a_result = ~jnp.isnan(jnp.stack(list(found.values()))).all(0)
        is_sound = jnp.isfinite(fixed["hidden"]).all(1) & has_a_result

        def harmless(name: str, operand: jax.Array) -> jax.Array:
            if name in weights:
                if not self.linear:  # A weight of 0 there has no derivative either.
                    operand = jnp.where(is_sound | (operand != 0), operand, 0)
                return weighed(operand, one_or_nan(is_sound, operand.dtype))
            stand_in = jnp.array(not jnp.issubdtype(operand.dtype, jnp.integer), operand.dtype)
            return jnp.where(is_sound.reshape(-1, *[1] * (operand.ndim - 1)), operand, stand_in)

        @jax.checkpoint
        def computed(chunk: Arrays) -> tuple[Arrays, Arrays]:
            rows, terms = self._step(head.pullback, chunk, is_new)
            return rows, {name: term() for name, term in terms.items()}

        rows, terms = computed(
            {n: x if n in head.shared else harmless(n, x) for n, x in chunk.items()}
        )
        rows |= {name: jnp.where(is_sound, rows[name], found[name]) for name in rows.keys() & found}
        return rows, {name: functools.partial(terms.__getitem__, name) for name in terms}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pullback(Products):
    """The gradients alone, for weights that are the results' cotangents."""

    @property
    def linear(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset(map(weight_name, self.head.results))


def _hidden_gradient_dtype(operands: Mapping[str, Any]) -> jnp.dtype:
    return operands["kernel" if needs_loss_scale(operands["hidden"].dtype) else "hidden"].dtype


def _is_worth_padding(classes: Any, auto_devices: int) -> bool:
    """Not if XLA might split the classes, since padding would then move them between devices."""
    if jax.export.is_symbolic_dim(classes):
        return False
    return classes % _ALIGNED_CLASSES != 0 and math.gcd(classes, auto_devices) == 1


def _padded(array: jax.Array) -> jax.Array:
    """With more classes, all zeros. The barrier keeps the padding out of the products."""
    padding = (0, 0), (0, -array.shape[1] % _PADDED_CLASSES)
    return jax.lax.optimization_barrier(jnp.pad(array, padding))
