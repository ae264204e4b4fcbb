"""A jaxpr as a graph of values and their readers, with calls opened and repeated steps merged."""

import collections
import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jax_softmax._fuse.ir import own_calls, releases
from jax_softmax._fuse.ir.releases import body, constants, function_name, is_from, variables

ELEMENTWISE = frozenset(
    """abs add add_any and atan2 cbrt ceil clamp convert_element_type copy cos div eq erf erf_inv
    erfc exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne
    neg not or pow pvary reduce_precision rem round rsqrt select_n sign sin sqrt square
    stop_gradient sub tanh xor""".split()  # noqa: SIM905
)
RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze"})
VIEWS = RESHAPES | {"slice", "transpose"}
# These return their operand, with a note for the partitioner or for a remat policy.
MARKS = frozenset({"name", "sharding_constraint"})
SIMPLE = ELEMENTWISE | VIEWS | {"concatenate", "gather", "iota", "reduce_max", "reduce_sum"}

# Custom derivatives that are known to be their function's true one. Any other is a user's.
_TRUE_RULES = {"_softmax": "jax", "_logsumexp_impl": "jax", "weighted_logsoftmax": "optax"}
_CUSTOM_JVPS = ("custom_jvp_call", "custom_jvp3")
# A larger function that is called several times is planned once, and stays a call.
_MOST_EQUATIONS_REPEATED = 40
_LARGEST_EAGER_CONSTANT = 2**14


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Value:
    aval: Any
    node: "Node | None" = None
    data: Any = None  # A constant's contents.
    origin: str = "stored"  # For an input: "stored", "sliced" from what is, or "computed".
    is_output: bool = False
    is_stored: bool | None = None  # `storage.is_stored` keeps its answer here.
    users: "list[Node]" = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    @property
    def is_concrete(self) -> bool:
        """Whether it is a constant whose contents are known while tracing."""
        return self.data is not None and not isinstance(self.data, jax.core.Tracer)

    def on_host(self) -> np.ndarray | None:
        """A concrete constant's entries, unless another process holds some of them."""
        is_here = self.is_concrete and getattr(self.data, "is_fully_addressable", True)
        return np.asarray(self.data) if is_here else None

    @property
    def only_user(self) -> "Node | None":
        """The one step that needs it, if that has one result."""
        is_only = len(self.users) == 1 and not self.is_output and len(self.users[0].outputs) == 1
        return self.users[0] if is_only else None

    def made_by(self, *names: str) -> "Node | None":
        return self.node if self.node is not None and self.node.name in names else None


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """An equation. One that has been opened is a call, and is not among the graph's nodes."""

    equation: Any
    name: str
    inputs: list[Value]
    index: int
    calls: "tuple[Node, ...]"  # Those that it lies in, outermost first.
    outputs: list[Value] = dataclasses.field(default_factory=list)
    inner: list[Value] = dataclasses.field(default_factory=list)  # All that a call computes.

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    def bind(self, inputs: Sequence[Any], /, **changes: Any) -> Sequence[Any]:
        primitive = self.equation.primitive
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(self.params | changes))
        return outputs if primitive.multiple_results else [outputs]

    @property
    def has_rule(self) -> bool:
        """Of a call: whether it has a derivative of its own, and so stays whole if it stays."""
        return self.name in _CUSTOM_JVPS or (self.is_ours and own_calls.is_logsumexp(self.callee))

    @property
    def is_ours(self) -> bool:
        return self.name == "jit" and is_from(self.params["jaxpr"], "jax_softmax")

    @property
    def is_differentiated(self) -> bool:
        return "jvp(" in str(self.name_stack)

    @property
    def request(self) -> str | None:
        return next(iter(releases.requests(self.equation)), None)

    @property
    def callee(self) -> Any:
        """The first jaxpr that it runs, or None."""
        return next((jaxprs[0] for jaxprs in releases.bodies(self.equation).values()), None)

    @property
    def name_stack(self) -> Any:
        stack = self.equation.source_info.name_stack
        for call in reversed(self.calls):
            stack = call.equation.source_info.name_stack + stack
        return stack


class Graph:
    """`inputs` are the jaxpr's constants and arguments, and `nodes` its live equations in order."""

    def __init__(
        self,
        jaxpr: Any,
        origins: Sequence[str] = (),
        opens_all: bool = True,
        unread: Container[int] = (),
    ) -> None:
        self.nodes: list[Node] = []
        self.calls: list[Node] = []
        self._opens_all = opens_all
        self._known: dict[Any, Any] = {}
        self.inputs = [Value(variable.aval) for variable in variables(jaxpr)]
        for value, constant in zip(self.inputs, constants(jaxpr), strict=False):
            # A graph is full of cycles. Outside jit, they would keep a dead array from being freed.
            is_small = opens_all or getattr(constant, "size", 0) <= _LARGEST_EAGER_CONSTANT
            value.data = (
                constant if is_small and not isinstance(constant, jax.core.Tracer) else None
            )
        for value, origin in zip(self.inputs[::-1], origins[::-1], strict=False):
            value.origin = origin
        self.outputs = self._add(jaxpr, self.inputs, ())
        for place, value in enumerate(self.outputs):
            value.is_output |= place not in unread
        self.link_live_nodes()

    def _add(self, jaxpr: Any, inputs: Sequence[Value], calls: tuple[Node, ...]) -> list[Value]:
        scope = dict(zip(variables(jaxpr), inputs, strict=True))

        def read(atoms: Iterable[Any]) -> list[Value]:
            return [
                self._constant(atom.val, atom.aval) if type(atom) is core.Literal else scope[atom]
                for atom in atoms
            ]

        equations = body(jaxpr).eqns
        repeats = collections.Counter(id(e.params.get("jaxpr")) for e in equations)
        for equation in equations:
            name = releases.name_of(equation)
            node = Node(equation, name, read(equation.invars), len(self.nodes), calls)
            callee = self._callee(node, repeats)
            if callee is None:
                node.outputs = self._outputs(node)
            else:
                closed_over = map(
                    self._constant, constants(callee), (v.aval for v in variables(callee))
                )
                node.outputs = self._add(callee, [*closed_over, *node.inputs], (*calls, node))
                self.calls.append(node)
            for call in calls:
                call.inner += node.outputs
            scope.update(zip(equation.outvars, node.outputs, strict=True))
        return read(body(jaxpr).outvars)

    def _callee(self, node: Node, repeats: collections.Counter[int]) -> Any:
        """The jaxpr to put in a node's place, if it is a call that means no more than its body."""
        if node.name not in ("jit", *_CUSTOM_JVPS) or node.equation.effects:
            return None
        callee = node.callee
        if node.name in _CUSTOM_JVPS:
            package = _TRUE_RULES.get(function_name(callee))
            is_fit = len(variables(callee)) == len(constants(callee)) + len(node.inputs)
            return callee if package and is_fit and is_from(callee, package) else None
        if not _is_plain_jit(node):
            return None
        if node.is_ours:
            inputs, outputs = (
                [a.aval for a in atoms] for atoms in (node.inputs, node.equation.outvars)
            )
            return own_calls.spelled_out(callee, inputs, outputs)
        is_cheap = repeats[id(callee)] == 1 or len(body(callee).eqns) <= _MOST_EQUATIONS_REPEATED
        return callee if is_cheap and (self._opens_all or is_from(callee, "jax")) else None

    def _outputs(self, node: Node) -> list[Value]:
        avals = [variable.aval for variable in node.equation.outvars]
        if node.name == "convert_element_type" and _is_real_number(node.inputs[0], avals[0]):
            with np.errstate(all="ignore"):
                number = np.asarray(node.inputs[0].data).astype(avals[0].dtype)
            if not avals[0].weak_type:
                return [self._constant(number, avals[0])]
        outputs = [Value(aval, node) for aval in avals]
        if node.name in SIMPLE and not node.request:
            key = (node.name, *node.inputs, *node.params.items(), *avals)
            try:
                known = self._known.setdefault(key, outputs)
            except TypeError:  # A parameter has no hash.
                known = outputs
            if known is not outputs:
                return known
        self.nodes.append(node)
        return outputs

    def _constant(self, data: Any, aval: Any) -> Value:
        if isinstance(data, jax.core.Tracer) or aval.shape or not isinstance(aval.dtype, np.dtype):
            return Value(aval, data=data)
        return self._known.setdefault((aval, np.asarray(data).tobytes()), Value(aval, data=data))

    def link_live_nodes(self) -> None:
        for value in (*self.inputs, *(v for n in self.nodes for v in (*n.inputs, *n.outputs))):
            value.users = []
        live = []
        for node in reversed(self.nodes):
            if node.equation.effects or any(v.users or v.is_output for v in node.outputs):
                live.append(node)
                for value in dict.fromkeys(node.inputs):
                    value.users.append(node)
        self.nodes = live[::-1]


def _is_real_number(value: Value, result: Any) -> bool:
    """Whether NumPy casts this constant as XLA would."""
    return (
        value.is_concrete
        and not value.shape
        and jax.numpy.issubdtype(result.dtype, np.floating)
        and not jax.numpy.issubdtype(value.dtype, np.complexfloating)
    )


def _is_plain_jit(node: Node) -> bool:
    """Whether it says nothing of placement, layout, donation or compilation."""
    params = node.params
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    wishes = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(wishes)
        or any(params.get("donated_invars", ()))
        or params.get("compiler_options_kvs")
        or node.request
        or releases.is_inlined_by_request(node.equation)
    )


def is_array(value: Value) -> bool:
    """Not a token, a ref or a key, and of known size."""
    aval = value.aval
    return (
        isinstance(aval, jax.core.ShapedArray)
        and isinstance(aval.dtype, np.dtype)
        and all(isinstance(size, int) for size in aval.shape)
    )
