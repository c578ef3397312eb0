"""The pages on the IR, the toolchains and rocKE's names say what is so."""

import importlib.util
import pkgutil
import re
from pathlib import Path

import pytest

from rocke.cli import COMMANDS

ROOT = Path(__file__).parents[2]


def page(name):
    if not (path := ROOT / "docs" / name).exists():
        pytest.skip("needs a checkout")
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["ir.md", "toolchains.md"])
def test_a_pages_examples_run_and_print_what_it_shows(name, capsys):
    blocks, names = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page(name)), {}
    assert "python" in dict(blocks)
    for language, text in blocks:
        if language == "python":
            exec(compile(text, name, "exec"), names)
        elif language == "text":
            assert capsys.readouterr().out.strip() == text.strip()


def test_what_rockes_names_are_mapped_to_exists():
    rows = [line.split("|") for line in page("from-rocke.md").splitlines() if line.startswith("|")]
    ours = " ".join(cells[2] for cells in rows)
    names = re.findall(r"`(rocke(?:\.\w+)+)", ours)
    assert len(names) > 30
    for name in names:
        if name == "rocke.torch":  # importing it needs PyTorch
            assert importlib.util.find_spec(name)
        else:
            pkgutil.resolve_name(name)
    assert set(re.findall(r"`rocke (\w+)", ours)) <= set(COMMANDS)
    for path in re.findall(r"`((?:src|tools|benchmarks|examples|include)/[\w./]*)", ours):
        assert (ROOT / path).exists(), path
