"""The example of docs/loss.md runs."""

import re
from pathlib import Path

import pytest

pytest.importorskip("torch", exc_type=ImportError)


def test_the_example_runs(monkeypatch):
    monkeypatch.setenv("ROCKE_DEVICE", "emu:gfx950")
    page = Path(__file__).parents[2] / "docs/loss.md"
    (example,) = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    exec(compile(example, page, "exec"), {})
