"""The example of docs/generate.md runs."""

import re
from pathlib import Path

import pytest

pytest.importorskip("torch", exc_type=ImportError)
pytest.importorskip("transformers", exc_type=ImportError)


def test_the_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "generate.md").read_text()
    (block,) = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(block, {})
