"""The examples of docs/transformers.md run, one after another, and print the table shown."""

import re
from pathlib import Path

import pytest


def test_the_examples_run(monkeypatch, capsys):
    pytest.importorskip("torch", exc_type=ImportError)
    pytest.importorskip("transformers")
    monkeypatch.setenv("ROCKE_DEVICE", "emu:gfx950")
    page = (Path(__file__).parents[2] / "docs" / "transformers.md").read_text()
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), scope)
    assert [len(each.generated_tokens) for each in scope["results"].values()] == [2, 2]
    printed = capsys.readouterr().out
    assert re.search(r"```text\n(.*?)```", page, re.S)[1] in printed, printed
