"""The examples of the page on experts, each of which goes on from the last."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "experts.md"


def test_the_examples_of_experts_run_in_order(monkeypatch):
    monkeypatch.setenv("ROCKE_DEVICE", "emu:gfx950")
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)
    assert blocks
    exec("\n".join(blocks), {})
