"""Cards of each family and size, through the stand-in HIP library."""

import json
import sys
from contextlib import suppress

import numpy as np
import pytest

import c_abi
from helpers.serving import CHECKOUT, KEPT, build_folder, options_of, run, stand_in_hip, tensors
from recipe.test_kept_ops import PROBLEMS as KEPT_PROBLEMS
from rocke import _native, recipes
from rocke.tuning import problem

# On a large card its pixels are split into parts, and on a small one they are not.
WIDE_GRADIENT = "conv_weight_grad x=f16[8,28,28,256] dy=f16[8,28,28,512] kernel_size=3 padding=1"
STREAM_K = "tile=128x128x32 waves=2x2 stream_k=yes"
SPLIT_BY_UNITS = [
    problem("conv_weight_grad", size=24, channels=32, filters=64),
    problem("gemm", m=256, n=256, k=256, config=STREAM_K),
]


def on_cards(cards, *words, **variables):
    gpus = " ".join(f"{arch}={units}" for arch, units in cards)
    variables |= {"ROCKE_HIP_LIBRARY": stand_in_hip(), "FAKE_HIP_GPUS": gpus}
    path = f"{CHECKOUT}/tests:{CHECKOUT}/tools"
    return run(sys.executable, *words, PYTHONPATH=path, **variables).stdout


@pytest.mark.parametrize(
    "setting", [{}, {"GPU_ENABLE_WGP_MODE": 0}, {"GPU_ENABLE_WGP_MODE": "true"}]
)
def test_every_family_counts_compute_units(setting):
    cards = [("gfx1100", 96), ("gfx1201", 64), ("gfx1151", 40), ("gfx1200", 32), ("gfx950", 256)]
    report = json.loads(on_cards(cards, "-m", "rocke", "doctor", "--json", **setting))
    assert [(gpu["arch"], gpu["compute_units"]) for gpu in report["drivers"][0]["devices"]] == cards


def test_an_indirect_array_must_be_on_the_gpu():
    program = """
import numpy as np, rocke
from emulator.building import kernel_text
gpu, x = rocke.device("hip:0"), np.zeros(4, np.int32)
kernel = gpu.load(rocke.assemble(kernel_text("", "gfx942"), "gfx942"))["k"]
kernel.launch(1, 64, [None], indirect=[gpu.upload(x)])
try:
    kernel.launch(1, 64, [None], indirect=[x])
except ValueError as error:
    print(error)"""
    assert b"indirect array 0 is on the host" in on_cards([("gfx942", 304)], "-c", program)


def samples(arch, ops):
    for op in ops:
        for sample in _native.operation(op).samples:
            with suppress(ValueError, TypeError):  # the target lacks what the sample needs
                yield _native.plan_text(f"{op} {sample}", arch).call


# MI300X in CPX mode and MI300A; MI355X in CPX mode; Radeon 7900 XT and a partly masked one.
@pytest.mark.parametrize(
    ("arch", "counts", "ops"),
    [
        ("gfx942", [38, 228], _native.operation_names()),
        ("gfx950", [32], ["conv_weight_grad", "fused_moe"]),
        ("gfx1100", [84, 8], ["conv_weight_grad", "paged_attention"]),
    ],
)
def test_a_bundle_serves_its_calls_on_any_card_of_its_target(arch, counts, ops, tmp_path):
    calls = [*samples(arch, ops), WIDE_GRADIENT]
    recipes.Bundle.create(tmp_path / "bundle", calls=calls, arches=[arch])
    cards = [(arch, units) for units in counts]
    assert on_cards(cards, __file__, "plan", tmp_path / "bundle", len(cards), *calls) == b"served\n"


def test_a_plan_for_the_usual_card_is_right_on_a_small_one(tmp_path):
    calls = [each.plan("gfx942").call for each in SPLIT_BY_UNITS]
    for index, (call, each) in enumerate(zip(calls, SPLIT_BY_UNITS)):
        config = getattr(each, "config", None) or ""
        words = ["--call", call, *["--config", config] * bool(config)]
        bundler = build_folder() / "bin/rocke-bundle"
        run(bundler, "create", "-o", tmp_path / f"{index}", "--arch", "gfx942", *words)
    assert on_cards([("gfx942", 2)], __file__, "run", tmp_path) == b"right\n"


def test_a_kept_bundle_serves_its_calls_on_other_cards():
    calls = [each.plan("gfx942").call for each in KEPT_PROBLEMS]
    cards = [("gfx942", 1), ("gfx942", 38)]
    assert on_cards(cards, __file__, "plan", KEPT / "bundle_of_ops.cbor", 2, *calls) == b"served\n"


def plan_on_every_card(bundle, cards, *calls):
    c = c_abi.engine()
    opened = c.bundle_open_file(bundle)
    for call in calls:
        name, _, text = call.partition(" ")
        op = c.op_from_bundle(opened, name)
        for index in range(int(cards)):
            c.plan_create(op, c.device_open(f"hip:{index}"), text, None)
    print("served")


def run_on_the_first_card(folder):
    c = c_abi.engine()
    for index, each in enumerate(SPLIT_BY_UNITS):
        op = c.op_from_bundle(c.bundle_open_file(f"{folder}/{index}"), each.op)
        arrays, options = (
            each.arrays(np.random.default_rng(0)),
            options_of(each.plan("gfx942").call),
        )
        c.op_run(op, c.device_open("hip:0"), *tensors(**arrays), options, None)
        assert each.error(arrays) <= 1
    print("right")


if __name__ == "__main__":
    {"plan": plan_on_every_card, "run": run_on_the_first_card}[sys.argv[1]](*sys.argv[2:])
