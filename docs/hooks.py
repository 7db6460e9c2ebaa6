"""MkDocs hooks: formulas become MathML, and every public name must have an entry on the site."""

import html
import inspect
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from latex2mathml.converter import convert

import jaxcode
import jaxcode.sklearn

_log = logging.getLogger("mkdocs.hooks")  # The build is strict, so a warning fails it.
_FORMULA = re.compile(r'<div class="arithmatex">\\\[(.*?)\\\]</div>', re.S)
# MkDocs does not look inside notebooks for links to other pages.
_LINK_TO_SOURCE = re.compile(r'(href="[\w./]+)\.(?:md|ipynb)\b')


def on_page_content(content: str, **_: Any) -> str:
    """Browsers draw MathML themselves, so the site needs no script from elsewhere."""
    content = _FORMULA.sub(lambda found: convert(html.unescape(found[1]), display="block"), content)
    return _LINK_TO_SOURCE.sub(r"\1.html", content)


def on_post_build(config: Any) -> None:
    pages = Path(config.site_dir).glob("reference/api/*.html")
    entries = {
        name for page in pages for name in re.findall(r'id="(.*?)"', page.read_text("utf-8"))
    }
    for name, value in [*_public(jaxcode), *_public(jaxcode.sklearn)]:
        if name not in entries:
            _log.warning(f"{name} is public, but the API reference lacks it")
        elif callable(value) and not _has_docstring(value):
            _log.warning(f"{name} is public, but has no docstring")


def _has_docstring(value: Any) -> bool:
    """A dataclass that has none is given its signature as one."""
    return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")


def _public(module: ModuleType) -> Iterator[tuple[str, Any]]:
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from _public(value)
        else:
            yield f"{module.__name__}.{name}", value
