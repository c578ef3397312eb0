"""A flag is honoured or refused, on the command line, in a row, and between the two."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import rocke
from rocke.catalogue import kinds
from rocke.catalogue._problem import Data
from rocke.tuning import problem, read_problems

EMULATOR = ("--device", "emu:gfx942")
SMALL = ("gemm", "-m", "8", "-n", "16", "-k", "256")


def test_w4a16_takes_the_scales_that_were_asked_for(command):
    result = command("run", *SMALL, "--dtype", "w4a16", "--scales", "row", *EMULATOR, "--json")
    report = json.loads(result.out)
    asked = [report["problem"][name] for name in ("dtype", "b_dtype", "scales")]
    assert (asked, report["passed"]) == (["f16", "u4", "row"], True)
    assert problem("gemm", dtype="w4a16", b_dtype="i4").b_dtype == "i4"


@pytest.mark.parametrize("shorthand", ["mxfp8", "mxfp4", "w4a16", "tf32"])
def test_a_rows_type_takes_nothing_from_the_commands_shorthand(command, shorthand):
    Path("t.csv").write_text("dtype,m\nbf16,8\n,8\n")
    result = command("bench", *SMALL, "--dtype", shorthand, "--csv", "t.csv", *EMULATOR, "--json")
    timed = [each["problem"] for each in json.loads(result.out)["problems"]]
    assert timed == ["8x16x256 bf16 rc", str(problem("gemm", m=8, n=16, k=256, dtype=shorthand))]


@pytest.mark.parametrize(
    ("shorthand", "name", "value"),
    [
        ("mxfp8", "scales", "row"),
        ("mxfp4", "scales", "none"),
        ("w4a16", "b_dtype", "i8"),
        ("tf32", "tf32", False),
    ],
)
def test_a_flag_that_contradicts_a_shorthand_is_refused(tmp_path, shorthand, name, value):
    message, path = f"dtype {shorthand} means {name} .*, but {name} is {value}", tmp_path / "t.csv"
    with pytest.raises(ValueError, match=message):
        problem("gemm", dtype=shorthand, **{name: value})
    for text, flags in [
        (f"dtype,{name}\n{shorthand},{value}\n", {}),
        (f"dtype\n{shorthand}\n", {name: value}),
        (f"{name}\n{value}\n", {"dtype": shorthand}),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=f"line 2: {message}"):
            read_problems(path, "gemm", **flags)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run gemm --dtype mxfp8 --scales row", "dtype mxfp8 means scales mx"),
        ("run gemm --tf32", "tf32"),
        ("run gemm --fast-sums", "fast_sums"),
        ("run tf32_probe --masked", "masked is for the preparation prepacked"),
        ("run attention --sparsity -0.5", "not a number from 0 to 1"),
        ("run attention --softcap nan", "not a finite number"),
        ("run attention --k 2", "unrecognized arguments: --k"),
        ("run grouped_gemm --group 2", "unrecognized arguments: --group"),
        ("bench gemm --warm", "--warm needs a GPU"),
        ("compile gemm --arch gfx942 --emit machine --codegen llvm", "leave out --codegen llvm"),
    ],
)
def test_a_flag_that_does_not_apply_is_refused(command, monkeypatch, words, cause):
    monkeypatch.setenv("ROCKE_DEVICE", "emu:gfx942")
    result = command(*words.split())
    assert (result.status != 0, result.out) == (True, "")
    assert cause in result.err


@pytest.mark.parametrize("op", ["argmax", "softmax", "reduce"])
@pytest.mark.parametrize("axis", [-1, -2])
def test_an_axis_may_count_from_the_end(command, op, axis):
    result = command("run", op, "-m", "5", "-n", "24", "--axis", str(axis), *EMULATOR, "--json")
    report = json.loads(result.out)
    assert (report["problem"]["axis"], report["passed"]) == (axis, True)


def another_value(each):
    if choices := each.metadata.get("choices"):
        return next(choice for choice in choices if choice != each.default)
    if each.name.endswith("dtype"):
        return "f16" if each.default == "bf16" else "bf16" if each.default else "fp8e4m3"
    if isinstance(each.default, tuple):
        return (*each.default[:-1], 32)
    usual = {bool: not each.default, float: 0.5, str: "bqhd,bkhd->bhkq", type(None): 2}
    return each.default * 2 if type(each.default) is int else usual[type(each.default)]


@pytest.mark.parametrize("kind", kinds().values(), ids=kinds())
def test_every_flag_changes_the_call_or_is_refused(kind):
    def call_of(each):
        tensors = each.inputs(Data(None))
        return {n: (t.dtype, t.shape, t.strides) for n, t in tensors.items()}, each.options()

    for each in (each for each in fields(kind) if each.name != "config"):
        try:
            changed = call_of(problem(kind.op, **{each.name: another_value(each)}))
        except ValueError:
            continue
        assert changed != call_of(kind()), each.name


def test_tuning_keeps_what_a_call_asks_for(tmp_path):
    a, how = np.ones((16, 16), np.float16), {"store": tmp_path / "s", "candidates": 1}

    def tune(**keywords):
        keywords.setdefault("device", "emu:gfx942")
        return rocke.tune(lambda: rocke.ops.gemm(a, a, **keywords), again=True, **how)[0]

    stingy = rocke.open_emulator("gfx942", max_instructions=5)
    assert "budget of 5" in tune(device=stingy).error
    assert "budget of 5" in rocke.tune(problem("cast", m=1), device=stingy, **how)[0].error
    assert "tile=128x128x32" in [t.config for t in tune(config="tile=128x128x32").result.timings]
    with pytest.raises(ValueError, match="Leave out codegen='direct'"):
        tune(codegen="direct")
