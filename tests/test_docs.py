"""The README and the manual: their examples print what they show, and their links are whole."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.manual import PAGES, ROOT, examples, run

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
NUMBER = re.compile(r"\d+(?:\.(\d+))?")


def name_of(path):
    return f"{path.parent.name}-{path.stem}" if path.parent != ROOT else path.stem


def agrees(shown, printed):
    """The same words, and numbers within a fifth or two of their last digits, since runs vary."""
    pairs = zip(NUMBER.finditer(shown), NUMBER.finditer(printed), strict=True)
    return NUMBER.sub("0", shown) == NUMBER.sub("0", printed) and all(
        float(new[0]) == pytest.approx(float(old[0]), 0.2, 2.001 / 10 ** len(old[1] or ""))
        for old, new in pairs
    )


def test_an_outdated_result_is_noticed():
    assert agrees("error 0.03 in 50%", "error 0.05 in 55%")
    assert not agrees("error 0.03", "error 0.06") and not agrees("error 1.0", "risk 1.0")


@pytest.mark.slow
@pytest.mark.usefixtures("own_cache")
@pytest.mark.filterwarnings("ignore:jax.sharding.SingleDeviceSharding")  # orbax still uses it.
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=name_of)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example, printed in run(page):
        assert not re.search(r"\b(nan|inf)\b", printed)
        assert example["shown"] is None or agrees(example["shown"], printed), printed


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=name_of)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_index_lists_every_page_and_notebook():
    index = ROOT / "docs" / "index.md"
    assert NOTEBOOKS
    for path in {*PAGES[1:], *NOTEBOOKS} - {index}:
        link = Path(os.path.relpath(path, index.parent)).as_posix()
        assert f"({link})" in index.read_text("utf-8")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_a_notebook_opens_with_a_question_and_is_kept_with_its_answer(path):
    cells = json.loads(path.read_bytes())["cells"]
    assert "?" in "".join(cells[0]["source"])
    assert "image/png" in cells[-1]["outputs"][-1]["data"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert not any(x["output_type"] == "error" or x.get("name") == "stderr" for x in outputs)
