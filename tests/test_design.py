"""The package's shape: its layers, its public names, and what importing it does."""

import ast
import collections
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxcode as jc
from tests import interface

PACKAGE = Path(jc.__file__).parent
LAYERS = [
    "_core", "_rows", "_arguments", "_nearest", "_covering", "sets", "decoders", "losses",
    "_encoder", "_prior", "_scheme", "_binding", "_union", "_origin", "_code_radius", "_registry",
    "solvers", "_encoding", "bounds",
    "_compression", "_learning", "training", "extend", "transport", "rate_distortion",
    "_certificates", "pickles", "_storage", "datasets", "plot", "_signatures", "__init__",
    "sklearn", "__main__",
]  # fmt: skip


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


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
        own = LAYERS.index(layer_of(path))
        later = [name for name in layers_imported(path.read_bytes()) if LAYERS.index(name) > own]
        assert not later, path


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_members_defined(source):
    """The names that a file's classes define, or that its methods assign on `self`."""
    for kind in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(kind):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                yield getattr(node, "id", getattr(node, "attr", ""))


def private_uses(source, layer):
    """Private members of any object but `self`, and private names imported from another layer."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            is_inherited = ast.unparse(node.value) in ("self", "cls", "super()")
            if not is_inherited and node.attr not in ("_replace", "_asdict"):
                yield node.attr
        elif isinstance(node, ast.ImportFrom) and f"{node.module}.".split(".")[1] != layer:
            yield from (f"import {own.name}" for own in node.names if is_private(own.name))


def test_every_form_of_private_use_is_seen():
    source = "from jaxcode.sets._box import _end\nfrom jaxcode.plot import _canvas\n"
    source += "self._own, self.set._theirs, state._replace(), kind.__name__"
    assert set(private_uses(source, "plot")) == {"import _end", "_theirs"}


def test_no_layer_uses_the_private_members_of_another():
    sources = collections.defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        sources[layer_of(path)].append(path.read_bytes())
    foreign = {}
    for layer, texts in sources.items():
        own = {name for text in texts for name in private_members_defined(text)}
        used = {name for text in texts for name in private_uses(text, layer)}
        foreign |= dict.fromkeys(used - own, layer)
    assert foreign == {"_negative_number_matcher": "__main__"}  # argparse has no public way.


def test_no_method_is_chosen_by_an_objects_class():
    kinds = {
        *jc.sets.__all__,
        *jc.decoders.__all__,
        *jc.solvers.__all__,
        "Iterative",
        "FirstMethod",
    }
    kinds -= {
        "Set",
        "Decoder",
        "Solver",
        "Norms",
        "default",
    }  # Arguments are checked against these.
    for path in PACKAGE.rglob("*.py"):
        refused = kinds | (set() if layer_of(path) == "_rows" else {"Source", "Stream", "Shards"})
        for line in re.findall(r"isinstance\(.*?\)|type\(.*\) (?:is|in) .*", path.read_text()):
            assert not refused & set(re.findall(r"\w+", line)), (path, line)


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
