"""The pages' links lead somewhere, and the examples that a new user meets first run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`\n]*`", "code", prose(page))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        goal = page.parent / file if file else page
        assert goal.exists(), file
        assert not anchor or anchor in anchors(goal), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if page.name not in readme] == []


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/batch-invariance.md",
        "docs/gemm.md",
        "docs/checkpoints.md",
        "docs/sampling.md",
        "docs/rows.md",
        "docs/linear-attention.md",
        "docs/language.md",
        "docs/tuning.md",
        "docs/from-triton.md",
    ],
)
def test_the_python_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROCKE_DEVICE", "emu:gfx950")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.S)
    assert blocks
    for i, block in enumerate(blocks):
        (path := tmp_path / f"example_{i}.py").write_text(block)
        exec(compile(block, path, "exec"), {})
