"""The manual's Python examples run as written, on tiny models in place of the real ones."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_run(page, tiny_folder, tmp_path, monkeypatch):
    code = "\n".join(EXAMPLE.findall(page.read_text()))
    for seed, size in enumerate(("135M", "360M", "1.7B")):
        if (name := f"HuggingFaceTB/SmolLM2-{size}-Instruct") in code:
            code = code.replace(name, tiny_folder("smollm", seed).as_posix())
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec(compile(code, page.name, "exec"), names)
    assert set(names) - {"__name__", "__builtins__"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
