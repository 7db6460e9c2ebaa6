"""The manual's pages and their examples. Run it to renew the results and pictures that they show.

An example is a `python` block. If a `text` block follows it, that is what it prints.
"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path

from matplotlib import pyplot

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"```python\n(?P<code>.*?)```\n(?:\n```text\n(?P<shown>.*?)```\n)?", re.S)


def examples(page):
    return list(EXAMPLE.finditer(page.read_text("utf-8")))


def run(page):
    """Run the examples in order, in the current folder, and give each with what it printed."""
    names, results = {"__name__": "__main__"}, []
    for example in examples(page):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(example["code"], page.name, "exec"), names)
        results.append((example, printed.getvalue()))
    pyplot.close("all")
    return results


def renew(page):
    text = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results = run(page)
        for picture in Path().glob("*.png"):
            if f"images/{picture}" in text:
                shutil.copy(picture, ROOT / "docs" / "images")
    for example, printed in reversed(results):
        if example["shown"] is not None:
            text = text[: example.start("shown")] + printed + text[example.end("shown") :]
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        renew(page)
