"""Kernels under `mypy --strict`. A line that ends in `# error: CODE` must have that error."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

CONTROLS = """
from collections.abc import Callable
from typing import Annotated

import numpy as np
from typing_extensions import assert_type

import rocke.lang as rk

@rk.kernel(configs=[{"BLOCK": 256}])
def add(
    x: rk.Tensor1,
    y: Annotated[rk.Tensor1, rk.f32],
    bias: rk.Tensor1 | None = None,
    BLOCK: rk.Const[int] = 64,
    THEN: rk.Const[Callable[[rk.Tile], rk.Tile]] = rk.relu,
) -> None:
    tile = rk.zeros(BLOCK)
    assert_type(tile.sum(), rk.Value)
    assert_type(tile.max(axis=0, keepdims=True), rk.Tile)
    assert_type(1 - tile.sum() * rk.exp(-tile), rk.Tile)
    assert_type(rk.where(tile.sum() < tile, 0.0, tile[:, None] @ tile), rk.Tile)
    x.load(0, BLOCK, fil=0)  # error: call-arg
    x[1:].load(0, BLOCK).sum(axes=0)  # error: call-overload
    x[rk.arange(BLOCK)].lod()  # error: union-attr
    rk.zeros(BLOCK, type=rk.f32)  # error: call-arg
    tile + "one"  # error: arg-type
    y.store(0, x)  # error: arg-type
    bias.load(0, BLOCK)  # error: union-attr

x = np.zeros(4, np.float32)
add(x, y=x, BLOCK=4, THEN=rk.gelu)
add(x, x, device="emu:gfx942", codegen="direct")
add(x, x, config={"BLOCK": 4})
add(x, x, BLOK=4)  # error: call-overload
add(x, x, devise="emu:gfx942")  # error: call-overload
add(x, x, BLOCK="4")  # error: call-overload
add(x)  # error: call-overload
"""

WITH_THE_PLUGIN = """
import rocke.lang as rk

@rk.kernel
def add(x: rk.Tensor[1], y: rk.Tensor[rk.f16, 2] | None, BLOCK: rk.Const[int] = 64) -> None:
    x.load(0, BLOCK, fil=0)  # error: call-arg

add(object(), None, BLOCK=4, device="emu:gfx942")
add(object(), None, BLOK=4, device="emu:gfx942")  # error: call-overload
"""


def check(folder, sources, settings=""):
    pytest.importorskip("mypy")
    for name, text in sources.items():
        (folder / name).write_text(text)
    (folder / "mypy.ini").write_text(f"[mypy]\nfollow_imports = silent\n{settings}")
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={os.devnull}", *sources],
        cwd=folder,
        env=os.environ | {"MYPYPATH": str(ROOT / "python")},
        capture_output=True,
        text=True,
    )
    wanted = {
        (name, str(number), line.partition("# error: ")[2])
        for name, text in sources.items()
        for number, line in enumerate(text.split("\n"), 1)
        if "# error: " in line
    }
    found = re.findall(r"^(.+?):(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.M)
    assert set(found) == wanted, done.stdout + done.stderr


def test_the_readme_and_the_tutorial_pass_and_mistakes_do_not(tmp_path):
    sources = {f"tutorial_{f.name}": f.read_text() for f in ROOT.glob("examples/tutorial/*.py")}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    sources |= {f"readme_{i}.py": block for i, block in enumerate(blocks)}
    assert len(sources) >= 10
    check(tmp_path, sources | {"controls.py": CONTROLS})


def test_the_plugin_reads_subscripts_and_the_launchs_keywords(tmp_path):
    settings = (
        "plugins = rocke.mypy_plugin\n"
        "[mypy-numpy.*,ml_dtypes,rich.*,bs4.*]\n"  # unread, to save time
        "follow_imports = skip\nfollow_imports_for_stubs = True"
    )
    check(tmp_path, {"subscripts.py": WITH_THE_PLUGIN}, settings)
