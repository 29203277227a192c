"""The manual's Python samples run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text = page.read_text()
    for sample in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(sample, str(page), "exec"), {})
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


def test_the_onnx_example_makes_one_node(capsys):
    pytest.importorskip("onnxruntime", "1.24", "1.23 has no QuantizeLinear of opset 23")
    runpy.run_path(str(ROOT / "examples" / "onnx_quantization_graph.py"), run_name="__main__")
    assert "13 nodes became ['AddRmsNormDynamicQuant']" in capsys.readouterr().out
