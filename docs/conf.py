"""Sphinx's settings. The build is strict: a broken link or an undocumented public name fails it."""

import inspect
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.util import logging

import jaxcode
import jaxcode.sklearn

project = html_title = "jaxcode"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
# The source folder is the repository's root, so that a link is the same there and on the site.
root_doc = "docs/index"
include_patterns = ["docs/**", "notebooks/*.ipynb"]
exclude_patterns = [".*", "build", "**/.ipynb_checkpoints"]
html_extra_path = ["_root"]  # It leads from the site's root to the index page.
html_theme = "furo"
html_show_copyright = False
html_math_renderer = "mathml"
default_role = "literal"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # `make notebooks` runs them.
nb_merge_streams = True

autodoc_default_options = {"members": True, "exclude-members": "set_fit_request, set_score_request"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # Expanded, the array types bury the arguments.
autodoc_preserve_defaults = True
napoleon_use_ivar = True
napoleon_attr_annotations = False


def add_contents(app: Sphinx, page: str, source: list[str]) -> None:
    """The menu follows the index page: a part for each heading, with the pages that it links."""
    if page != root_doc:
        return
    for part in source[0].split("\n## ")[1:]:
        pages = "\n".join(re.findall(r"\]\(([\w/.]+)\.\w+\)", part))
        caption = part.splitlines()[0]
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def escape_formulas(*event: Any) -> None:
    """In docstrings, bars are norms and stars are products; reStructuredText would read markup."""
    lines = event[-1]
    is_example = False
    for number, line in enumerate(lines):
        is_example = line.lstrip().startswith(">>>") or (is_example and bool(line.strip()))
        if not is_example:
            lines[number] = re.sub(r"(`.*?`)|[|*]", lambda own: own[1] or rf"\{own[0]}", line)


def write_mathml(writer: Any, formula: nodes.Element) -> None:
    """Browsers draw MathML themselves, so the site needs no script from elsewhere."""
    display = "block" if isinstance(formula, nodes.math_block) else "inline"
    mathml = convert(formula.astext(), display=display)
    # Tall symbols overflow a block's box, which would then get a scroll bar.
    writer.body.append(mathml.replace("<math ", '<math style="padding-block: 0.5em" ', 1))
    raise nodes.SkipNode


def require_documented(app: Sphinx, environment: Any) -> None:
    entries = environment.domains.python_domain.objects
    for name, value in [*public_names(jaxcode), *public_names(jaxcode.sklearn)]:
        if name not in entries or (callable(value) and not has_docstring(value)):
            logging.getLogger(__name__).warning(f"{name} is public, but is not documented")


def has_docstring(value: Any) -> bool:
    """A dataclass that has none is given its signature as one."""
    return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")


def public_names(module: ModuleType) -> Iterator[tuple[str, Any]]:
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_names(value)
        else:
            yield f"{module.__name__}.{name}", value


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_contents)
    app.connect("autodoc-process-docstring", escape_formulas, priority=400)  # Before napoleon.
    app.connect("env-check-consistency", require_documented)
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
