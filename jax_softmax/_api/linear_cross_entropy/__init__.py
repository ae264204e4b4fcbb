"""linear_cross_entropy: its arguments, its reductions, and its shards on an Explicit mesh."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_softmax._api import arguments, typed
from jax_softmax._api.arguments import AxisName
from jax_softmax._api.cross_entropy import coefficients
from jax_softmax._api.labels import are_not, host_labels
from jax_softmax._api.linear_cross_entropy.derivatives import Each, Total, counted
from jax_softmax._api.linear_cross_entropy.products import PER_TOKEN, Options, logits_dtype
from jax_softmax._backends.choice import arithmetic_dtype, requested_backend
from jax_softmax._backends.mesh import Arrays, explicit_axes, spec_names, vary_over
from jax_softmax._ops.operands import only
from jax_softmax._primitive.differentiation import differentiable
from jax_softmax._primitive.products import product

_REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    bias: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    axis_name: AxisName = None,
    backend: str | None = None,
) -> jax.Array:
    """`cross_entropy(hidden @ kernel + bias, labels)`, with the logits of one chunk at a time.

    The gradients of `kernel` and `bias` add up over the chunks in float32.

    Args:
      hidden: `[..., features]`. The leading axes are the tokens.
      kernel: `[features, classes]`, as in Flax. For tied embeddings, pass `embedding.T`.
      labels: Integers that broadcast to the tokens. One out of range gives NaN.
      weights: Factors for the tokens' losses. A token of weight 0 adds nothing, whatever it holds.
      reduction: "sum" adds up the weighted losses of the tokens that are not ignored. "mean"
        divides that by the sum of `abs(weights)` over them, and is 0 if that is 0. "none" returns
        each one, and its gradient takes four matrix products in place of three.
      bias: `[classes]`.
      ignore_index: As in `cross_entropy`.
      label_smoothing: As in `cross_entropy`.
      z_loss: As in `cross_entropy`.
      scale: Multiplies the logits: a scalar, `[classes]`, or `[..., 1]` with one for each token.
      softcap: As in `softmax`.
      chunk_size: The most tokens of one device in a chunk. The default keeps it within 1 GiB.
      precision: Of the matrix products, as in `jnp.matmul`.
      axis_name: Under `shard_map`, the mesh axes that split the classes of `kernel` and `bias`.
      backend: As in `softmax`. The matrix products are always XLA's.
    """
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    if chunk_size is not None:
        chunk_size = arguments.static_integer("chunk_size", chunk_size)
        if chunk_size < 1:
            raise ValueError(f"chunk_size counts tokens, and must be at least 1, not {chunk_size}")
    labels, ignore_index = host_labels(labels, ignore_index)
    options = Options(
        ignore_index=ignore_index,
        softcap=arguments.check_softcap(softcap) or None,
        chunk_size=chunk_size,
        precision=tuple(precision) if isinstance(precision, list) else precision,
        axis_names=arguments.static_axis_names(axis_name),
        backend=requested_backend(backend, "linear_cross_entropy", has_ascend_kernel=False),
    )
    given = {"hidden": hidden, "kernel": kernel, "weights": weights, "bias": bias, "scale": scale}
    given = {
        name: arguments.as_array(name, value)
        for name, value in given.items()
        if value is not None or name in ("hidden", "kernel")
    }
    factors = zip(("label_smoothing", "z_loss"), coefficients(label_smoothing, z_loss), strict=True)
    given |= {name: value for name, value in factors if value is not None}
    return _linear_cross_entropy(
        options, reduction, given.pop("hidden"), given | {"labels": labels}
    )


@functools.partial(typed.jit, static=2)
def _linear_cross_entropy(
    options: Options, reduction: str, hidden: Any, others: dict[str, Any]
) -> jax.Array:
    operands = _operands(others | {"hidden": hidden})
    specs, token_spec, class_axes = _specs(operands)
    mesh = max((jax.typeof(x).sharding.mesh for x in operands.values()), key=lambda m: m.size)
    if not any(any(jax.typeof(x).sharding.spec) for x in operands.values()):
        return _on_one_device(options, reduction, (), operands)
    token_axes = tuple(name for entry in token_spec for name in spec_names(entry))
    options = options._replace(axis_names=(*options.axis_names, *class_axes))
    return jax.shard_map(
        functools.partial(_on_one_device, options, reduction, token_axes),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=token_spec if reduction == "none" else PartitionSpec(),
        axis_names=explicit_axes(mesh),
    )({name: jax.reshard(x, NamedSharding(mesh, specs[name])) for name, x in operands.items()})


def _operands(given: dict[str, Any]) -> Arrays:
    """Checks them, and gives those with a value for each token the tokens' whole shape."""
    operands = {name: jnp.asarray(value) for name, value in given.items()}
    for name, array in operands.items():
        if jnp.iscomplexobj(array):
            raise TypeError(f"{name} must be real, not {array.dtype}")
    hidden, kernel = (arguments.as_inexact(operands[name]) for name in ("hidden", "kernel"))
    _check_shapes(hidden.shape, kernel.shape)
    tokens, classes = hidden.shape[:-1], kernel.shape[1]
    operands |= {"hidden": hidden, "kernel": kernel.astype(jnp.result_type(hidden, kernel))}
    if "bias" in operands:
        if (shape := operands["bias"].shape) != (classes,):
            raise ValueError(f"bias must have shape ({classes},), one for each class, not {shape}")
        operands["bias"] = arguments.as_inexact(operands["bias"])

    def for_each_token(name: str, array: jax.Array, *rest: int) -> jax.Array:
        shape = (*tokens, *rest)
        if arguments.joint_shape(shape, array.shape) != shape:
            raise ValueError(
                f"{name} of shape {array.shape} does not broadcast to {shape}, "
                f"for hidden of shape {hidden.shape}"
            )
        return jnp.broadcast_to(array, shape)

    wide = arithmetic_dtype(logits_dtype(operands))
    weights = operands.pop("weights", jnp.ones((), wide)).astype(wide)
    operands["weight"] = for_each_token("weights", weights)
    operands["labels"] = for_each_token("labels", arguments.as_integers("labels", given["labels"]))
    if (scale := operands.pop("scale", None)) is not None:
        if scale.shape in ((), (classes,)):
            operands["scale"] = scale.astype(wide)
        else:
            operands["token_scale"] = for_each_token("scale", scale.astype(wide), 1)
    return operands


def _check_shapes(hidden: tuple[int, ...], kernel: tuple[int, ...]) -> None:
    if not hidden:
        raise ValueError("hidden must have shape [..., features], and is a scalar")
    features = hidden[-1]
    if len(kernel) != 2 or kernel[0] != features:
        cure = ". Pass its transpose, `.T`" if kernel[1:] == (features,) else ""
        raise ValueError(
            f"kernel must have shape ({features}, classes) for hidden of shape {hidden}, "
            f"not {kernel}{cure}"
        )
    if kernel[1] == 0:
        raise ValueError(f"kernel must have at least one class, and has shape {kernel}")


def _specs(operands: Arrays) -> tuple[dict[str, PartitionSpec], PartitionSpec, tuple[Any, ...]]:
    """Tokens stay as in `hidden`, and classes as in `kernel`. Features are gathered."""
    *tokens, _ = jax.typeof(operands["hidden"]).sharding.spec
    taken = {name for entry in tokens for name in spec_names(entry)}
    *_, kernel_entry = jax.typeof(operands["kernel"]).sharding.spec
    class_axes = tuple(name for name in spec_names(kernel_entry) if name not in taken)
    classes = class_axes or None
    entries = {
        "hidden": (*tokens, None),
        "token_scale": (*tokens, None),
        "labels": tokens,
        "weight": tokens,
        "kernel": (None, classes),
    }
    specs = {n: PartitionSpec(*entries.get(n, (classes,) * x.ndim)) for n, x in operands.items()}
    return specs, PartitionSpec(*tokens), class_axes


def _on_one_device(
    options: Options, reduction: str, token_axes: tuple[Any, ...], operands: Arrays
) -> jax.Array:
    names, tokens = options.axis_names, operands["labels"].shape
    inputs = {
        name: x.reshape(math.prod(tokens), *x.shape[len(tokens) :]) if name in PER_TOKEN else x
        for name, x in operands.items()
    }
    inputs["kernel"] = vary_over(inputs["kernel"], names)
    weight = only(are_not(inputs["labels"], options.ignore_index), inputs.pop("weight"))
    if reduction == "mean":  # Before the gradients are rounded, so that they are rounded once.
        total = jax.lax.psum(jnp.abs(weight).sum(), token_axes)
        weight = jnp.where(total == 0, 0, weight / jnp.where(total == 0, 1, total))

    # In float16 a small gradient survives only if the caller's loss scale has reached it.
    if reduction != "none" and inputs["kernel"].dtype != jnp.float16:
        loss = differentiable(Total(options), inputs | {"weight": weight}, names)
        return jax.lax.psum(loss, token_axes)
    losses = product(counted(differentiable(Each(options), inputs, names), weight), weight)
    return losses.reshape(tokens) if reduction == "none" else jax.lax.psum(losses.sum(), token_axes)
