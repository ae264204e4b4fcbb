"""Emits an XLA custom call that the partitioner can split along its leading axes."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

Layout = tuple[int, ...]  # Logical axes, from the slowest in memory to the fastest.


def custom_call(
    target: str,
    operands: Sequence[jax.Array],
    result_types: Sequence[jax.ShapeDtypeStruct],
    /,
    *,
    batch_rank: int,
    operand_layouts: Sequence[Layout],
    result_layouts: Sequence[Layout],
    **attributes: Any,
) -> list[jax.Array]:
    """For `Kernel.native` only: it has no rule but the lowering.

    XLA cuts every operand and result alike on the first `batch_rank` axes, so none may have size 1
    where the others are longer: it would reach all devices but the first as padding.
    """
    return _custom_call_p.bind(
        *operands,
        target=target,
        result_types=tuple((result.shape, result.dtype) for result in result_types),
        batch_rank=batch_rank,
        operand_layouts=tuple(layout[::-1] for layout in operand_layouts),
        result_layouts=tuple(layout[::-1] for layout in result_layouts),
        attributes=tuple(attributes.items()),
    )


def _abstract_eval(first: ShapedArray, *_: ShapedArray, **params: Any) -> list[ShapedArray]:
    sharding = first.sharding.update(spec=PartitionSpec())
    return [
        first.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
        for shape, dtype in params["result_types"]
    ]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    rule = jax.ffi.ffi_lowering(
        params["target"],
        operand_layouts=params["operand_layouts"],
        result_layouts=params["result_layouts"],
        extra_attributes=_sharding_attributes(ctx.avals_in, ctx.avals_out, params["batch_rank"]),
    )
    return rule(ctx, *operands, **dict(params["attributes"]))


def _sharding_attributes(
    operands: Sequence[Any], results: Sequence[Any], batch_rank: int
) -> dict[str, ir.Attribute] | None:
    """Shardy's rule spreads shardings through the call; `num_batch_dims` then splits it."""
    shapes = [array.shape for array in (*operands, *results)]
    if not batch_rank or any(map(jax.export.is_symbolic_dim, itertools.chain(*shapes))):
        return None
    sizes = list(operands[0].shape[:batch_rank])
    mappings = []
    for shape in shapes:
        own_factors = range(len(sizes), len(sizes) + len(shape) - batch_rank)
        mappings.append(f"[{', '.join(map(_factor_name, (*range(batch_rank), *own_factors)))}]")
        sizes += shape[batch_rank:]
    sizes = [min(size, 2**30) for size in sizes]  # Its parser reads 32 bits.
    inputs, outputs = ", ".join(mappings[: len(operands)]), ", ".join(mappings[len(operands) :])
    factors = ", ".join(f"{_factor_name(number)}={size}" for number, size in enumerate(sizes))
    return {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(batch_rank)}),
        "sdy.sharding_rule": ir.Attribute.parse(
            f"#sdy.op_sharding_rule<({inputs})->({outputs}) {{{factors}}}, custom>"
        ),
    }


def _factor_name(number: int) -> str:
    """Shardy counts i, j, ..., z, z_1, z_2, ..."""
    past_z = number - (ord("z") - ord("i"))
    return f"z_{past_z}" if past_z > 0 else chr(ord("i") + number)


_custom_call_p = Primitive("jax_softmax_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_custom_call_p, _lower)
