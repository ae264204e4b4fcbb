"""The package's imports run one way, and each op is declared alike in Python and in C++."""

import ast
import graphlib
import importlib
import pkgutil
from pathlib import Path

import pytest

import jax_softmax
from jax_softmax import _ops
from jax_softmax._backends.extension import native
from jax_softmax._ops.op import RowOp

PACKAGE = Path(jax_softmax.__file__).parent
# From the top down. A module imports from its own layer and those below it.
LAYERS = ("", "_fuse", "_api", "_ops", "_primitive", "_backends", "ascend", "_native")
MODULES = {
    ".".join(("jax_softmax", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path
    for pattern in ("*.py", "*.pyi", "[_a]*/**/*.py")
    for path in PACKAGE.glob(pattern)
}


def imports_of(module):
    """Those inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                candidates = f"{node.module}.{alias.name}", node.module
                yield from [name for name in candidates if name in MODULES][:1]


def depth(module):
    folder = [*module.split("."), ""][1]
    return LAYERS.index(folder) if folder in LAYERS else 0


def test_no_module_imports_from_a_layer_above_it():
    edges = [(module, other) for module in MODULES for other in imports_of(module)]
    assert ("jax_softmax._api.softmax", "jax_softmax._ops.softmax") in edges
    assert [(module, other) for module, other in edges if depth(other) < depth(module)] == []


def test_no_imports_form_a_circle():
    graphlib.TopologicalSorter({module: set(imports_of(module)) for module in MODULES}).prepare()


def python_ops():
    modules = (f"{_ops.__name__}.{found.name}" for found in pkgutil.iter_modules(_ops.__path__))
    return {
        op.declaration.name: op
        for module in map(importlib.import_module, modules)
        for op in vars(module).values()
        if isinstance(op, type) and issubclass(op, RowOp) and "declaration" in vars(op)
    }


def test_both_sides_have_the_same_ops():
    assert python_ops().keys() == native.row_ops().keys()


@pytest.mark.parametrize("name", native.row_ops())
def test_an_op_has_its_own_file_and_the_declaration_of_its_header(name):
    op, header = python_ops()[name], native.row_ops()[name]
    assert op.__module__ == f"{_ops.__name__}.{name}"
    for key, own in op.declaration._asdict().items():
        if key != "name":
            assert own == (tuple(header[key]) if isinstance(own, tuple) else header[key]), key
    declared = op.declaration
    assert set(op.__dataclass_fields__) >= {*declared.inputs, *declared.row_operands}
    assert all(
        hasattr(op, result) for result in (*declared.outputs, *declared.summary, *op.derived)
    )
