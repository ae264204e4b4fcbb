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
# For each package, its folders from the top down. "" stands for its own files. A module imports
# from its own layer and those below it.
LAYERS = {
    "jax_softmax": ("", "_fuse", "_api", "_ops", "_primitive", "_backends", "ascend", "_native"),
    "jax_softmax._fuse": ("", "engine", "rules", "model", "match", "ir"),
}
MODULES = {
    ".".join(("jax_softmax", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path
    for pattern in ("*.py", "*.pyi", "*/**/*.py")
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


def upward(edges):
    """The imports that go from a layer to one above it."""

    def depth(package, module):
        folder = module.removeprefix(package).removeprefix(".").partition(".")[0]
        return LAYERS[package].index(folder) if folder in LAYERS[package] else 0

    return [
        (module, other)
        for module, other in edges
        for package in LAYERS
        if module.startswith(package) and other.startswith(package)
        if depth(package, other) < depth(package, module)
    ]


def test_no_module_imports_from_a_layer_above_it():
    edges = [(module, other) for module in MODULES for other in imports_of(module)]
    assert ("jax_softmax._api.softmax", "jax_softmax._ops.softmax") in edges
    assert upward(edges) == []


@pytest.mark.parametrize(
    "edge", [("_ops.linear.chunks", "_api.softmax"), ("_fuse.ir.graph", "_fuse.rules.head.cost")]
)
def test_an_upward_import_deep_in_a_folder_is_caught(edge):
    assert upward([tuple(f"jax_softmax.{module}" for module in edge)])


def test_every_file_and_every_layer_is_covered():
    assert set(PACKAGE.rglob("*.py")) <= set(MODULES.values())
    for package, layers in LAYERS.items():
        folders = {path.parent.name for path in MODULES[package].parent.glob("*/__init__.py")}
        assert folders <= set(layers)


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
