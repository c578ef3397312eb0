"""Runs each file of passes/ through `rocke asm` with the flags of its RUN lines, and FileCheck."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from rocke.cli import main

FILECHECK = shutil.which("FileCheck-22") or shutil.which("FileCheck")
RUNS = [
    pytest.param(path, prefix, flags.split(), id=f"{path.stem}-{prefix}")
    for path in sorted((Path(__file__).parent / "passes").glob("*.mach"))
    for prefix, flags in re.findall(r"^; RUN\((\w+)\): (.*)", path.read_text(), re.MULTILINE)
]


@pytest.mark.skipif(not FILECHECK, reason="needs LLVM's FileCheck")
@pytest.mark.parametrize(("path", "prefix", "flags"), RUNS)
def test_pass(path, prefix, flags, capfd):
    status = main(["asm", str(path), "--emit", "ir", *flags])
    out, err = capfd.readouterr()
    assert status == (prefix == "ERROR"), err
    command = [FILECHECK, path, f"--check-prefix={prefix}", "--dump-input=never"]
    checked = subprocess.run(command, input=out + err, text=True, capture_output=True)
    assert checked.returncode == 0, checked.stderr
