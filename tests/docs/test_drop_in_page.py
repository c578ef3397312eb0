"""The examples of docs/drop-in.md run, one after another."""

import re
from pathlib import Path

import pytest


def test_the_examples_run(monkeypatch):
    pytest.importorskip("torch", exc_type=ImportError)
    monkeypatch.setenv("ROCKE_DEVICE", "emu:gfx950")
    page = (Path(__file__).parents[2] / "docs" / "drop-in.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    assert blocks
    exec("\n".join(blocks), {})
