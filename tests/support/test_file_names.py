"""Files in a folder whose name is not UTF-8, or is awkward in another way."""

import json
import os
import runpy
import sys

import numpy as np
import pytest

import rocke
from helpers.serving import run, stand_in_hip
from rocke import recipes

# Each name, and how a message shows it.
NAMES = {
    "Latin-1": (b"caf\xe9", r"caf\xe9"),
    "half a character": (b"\xe2\x82 \xed\xa0\x80", r"\xe2\x82 \xed\xa0\x80"),
    "punctuation": ("é 'a' \"b\" 100%s {0} $x".encode(), "é 'a' \"b\" 100%s {0} $x"),
    "two lines": (b"a\nb", r"a\x0ab"),
}
PROGRAM = """import rocke
b = rocke.IRBuilder("stray")
b.global_store(b.param("out", rocke.PtrType(rocke.I32, "global")), 9, b.const_i32(7))
b.ret()
"""


@pytest.fixture(params=NAMES.values(), ids=NAMES)
def name(request):
    return request.param


@pytest.fixture
def folder(tmp_path_factory, name):
    (path := tmp_path_factory.mktemp("n") / os.fsdecode(name[0])).mkdir()
    return path


def test_a_builders_program_runs_from_there_and_its_fault_names_the_line(folder, name):
    (source := folder / "k.py").write_text(PROGRAM)
    kernel = runpy.run_path(str(source))["b"].kernel
    assert str(rocke.parse_ir(str(kernel))) == str(kernel)
    assert rocke.compile_kernel(kernel, arch="sm_90a").hsaco.isascii()
    recipes.FinishedKernel.of(kernel).save(folder / "k.json")
    hsaco = rocke.compile_kernel(recipes.load(folder / "k.json").build(), arch="gfx942").hsaco
    launch = rocke.device("emu:gfx942").load(hsaco)["stray"].launch
    launch(1, 1, [out := np.zeros(10, np.int32)])
    assert out[9] == 7
    with pytest.raises(rocke.KernelFault) as fault:
        launch(1, 1, [out[:2]])
    assert name[1].replace(r"\x0a", "?") + "/k.py:3" in str(fault.value)


def test_a_bundle_is_written_and_read_there(folder, name):
    recipe = recipes.Recipe.of_spec("gemm", "tile=64x64x32", "gfx942")
    assert list(recipes.Bundle.create(folder / "b", {"key": recipe})) == ["key"]
    with pytest.raises(ValueError) as error:
        recipes.Bundle(folder / "absent")
    assert f"{name[1]}/absent" in str(error.value)


def test_a_zero_byte_does_not_cut_a_name_short(tmp_path):
    recipes.Bundle.create(tmp_path / "b")
    with pytest.raises(ValueError, match="zero byte"):
        recipes.Bundle(f"{tmp_path}/b\0c")


COMMANDS = """
import os, sys
from rocke import cli
from rocke.catalogue import moe
moe.selftest_problems = lambda device: []
os.chdir(here := sys.argv[1])
open("t.csv", "w").write("m,n\\n1,64\\n")
open("k.s", "w").write("s_endpgm\\n")
for words in [
    "compile cast --arch gfx942 -o @k", "inspect @k", "run cast -m 1 --timeline @t.json",
    "tune cast --candidates 1 --csv @t.csv", "run cast -m 1 -n 64 --explain", "doctor",
    "selftest --only moe -o @r.json", "asm @k.s --arch gfx942 -o @a",
]:
    assert cli.main([word.replace("@", here + "/") for word in words.split()]) == 0, words
assert cli.main(["inspect", here + "/absent"]) == 1
"""


def test_every_command_works_there_and_names_it_in_valid_text(folder, name):
    settings = {"ROCKE_CACHE_DIR": folder, "ROCKE_TUNING": folder / "s.jsonl"}
    settings |= {"ROCKE_DEVICE": "emu:gfx942", "PYTHONIOENCODING": "utf-8:strict"}
    done = run(sys.executable, "-c", COMMANDS, folder, **settings)
    out = done.stdout.decode()
    for file in ("k", "t.json", "s.jsonl", "r.json"):
        assert f"{name[1]}/{file}" in out
    assert "the fastest in tuning" in out
    assert f"cannot read {folder.parent}/{name[1]}/absent" in done.stderr
    report = json.loads((folder / "r.json").read_text())["machine"]
    assert (report["cache"]["folder"], report["cache"]["kernels"] > 0) == (str(folder), True)


def test_a_store_that_cannot_be_read_is_named_in_an_explanation(folder, name):
    program = "import rocke; print(rocke.dispatch.dispatch(\n"
    program += "'gemm a=f16[8,8] b=f16[8,8]', 'gfx942').explanation)"
    assert name[1] in run(sys.executable, "-c", program, ROCKE_TUNING=folder).stdout.decode()


def test_a_driver_and_pytorch_may_be_installed_there(folder, name):
    (folder / "torch").mkdir()
    (folder / "torch/__init__.py").touch()
    (folder / "libamdhip64.so").symlink_to(stand_in_hip())
    words = sys.executable, "-m", "rocke", "doctor", "--json"
    done = run(*words, ROCKE_HIP_LIBRARY=folder / "libamdhip64.so", PYTHONPATH=folder)
    assert json.loads(done.stdout)["drivers"][0]["library"].endswith(f"{name[1]}/libamdhip64.so")
