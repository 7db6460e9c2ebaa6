"""The package's shape: its layers, its public names, and what importing it does."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxcode as jc
from tests import interface

PACKAGE = Path(jc.__file__).parent
LAYERS = [
    "_core", "_rows", "_arguments", "_nearest", "bounds", "sets", "decoders", "_scheme",
    "_registry", "solvers", "_encoding", "_learning", "training", "extend", "transport",
    "rate_distortion", "_certificates", "_storage", "datasets", "plot", "__init__", "sklearn",
    "__main__",
]  # fmt: skip


def layers_imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, layer, *_ = f"{stem}{alias.name}.".split(".")
                if package == "jaxcode":
                    yield layer if layer in LAYERS else "__init__"


def test_every_form_of_import_is_seen():
    source = "import jaxcode as jc, numpy\nfrom jaxcode import sets, fit\n"
    source += "def late():\n    from jaxcode.plot._canvas import Axes"
    assert list(layers_imported(source)) == ["__init__", "sets", "__init__", "plot"]


def test_each_layer_imports_only_from_those_before_it():
    for path in PACKAGE.rglob("*.py"):
        own = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        later = [name for name in layers_imported(path.read_bytes()) if LAYERS.index(name) > own]
        assert not later, path


def test_the_public_names_and_signatures_are_pinned():
    assert interface.listing().splitlines() == interface.PINNED.read_text().splitlines()


def test_nothing_is_public_by_accident():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        if not any(part.startswith("_") and part != "__init__" for part in parts):
            module = sys.modules[".".join(("jaxcode", *parts)).removesuffix(".__init__")]
            defined = {
                name
                for name, value in vars(module).items()
                if name[0] != "_" and getattr(value, "__module__", None) == module.__name__
            }
            assert defined <= set(module.__all__), path


def test_every_public_function_and_class_has_a_docstring():
    for name, value in interface.public():
        # A dataclass with none gets its signature.
        assert not callable(value) or not (value.__doc__ or "(").startswith(
            ("(", value.__name__ + "(")
        ), name


@pytest.mark.parametrize(
    ("program", "absent", "extra"),
    [
        ("import jaxcode; jaxcode.plot.gallery([[1.0]])", "matplotlib", "plot"),
        ("import jaxcode.sklearn", "sklearn", "sklearn"),
    ],
)
def test_a_missing_extra_is_named(program, absent, extra):
    program = f"import sys; sys.modules[{absent!r}] = None; {program}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f'the extra "jaxcode[{extra}]"' in result.stderr.splitlines()[-1]
