"""The twelve variants of the TF32 probe, against NumPy."""

import numpy as np
import pytest

import rocke
from helpers.arrays import nans, only_wrote_inside
from helpers.products import TF32_VARIANTS, seeded, values
from rocke import recipes
from rocke.ops import explain, tf32_probe
from rocke.quantize import to_tf32
from rocke.reference import tf32_probe_error

F32 = np.float32

# float32 bits, then the same cut off and rounded to nearest even.
PATTERNS = np.uint32(
    [
        [0x3F801001, 0x3F800000, 0x3F802000],
        [0x3F801000, 0x3F800000, 0x3F800000],
        [0x3F803000, 0x3F802000, 0x3F804000],
        [0xBF800FFF, 0xBF800000, 0xBF800000],
        [0x3FFFFFFF, 0x3FFFE000, 0x40000000],
        [0x7F7FFFFF, 0x7F7FE000, 0x7F800000],
    ]
)


@pytest.mark.parametrize(("side", "preparation", "host"), TF32_VARIANTS)
def test_each_variant(device, side, preparation, host):
    def probe(a, b):
        if host:
            a, b = (to_tf32(x, nearest=host == "rounded") for x in (a, b))
        out = nans((len(a), b.shape[1]), F32)
        result = tf32_probe(a, b, out=out, side=side, preparation=preparation, device=device).copy()
        assert only_wrote_inside(out)
        return result

    acts_as = {"carrier": "raw", "rounded": "rne", "masked": "raw"}.get(
        host or preparation, preparation
    )
    wanted = PATTERNS[:, ["fp32", "raw", "rne"].index(acts_as)]
    column, one = PATTERNS[:, :1].view(F32), np.ones((1, 1), F32)
    np.testing.assert_array_equal(probe(column, one).view(np.uint32)[:, 0], wanted)
    np.testing.assert_array_equal(probe(one, column.T).view(np.uint32)[0], wanted)

    random = seeded(side)
    a, b = values(random, (45, 21), F32), values(random, (21, 37), F32, by_columns=side == 32)
    out = probe(a, b)
    for other in ("fp32", "raw", "rne"):
        assert (tf32_probe_error(out, a, b, other) <= 1) == (other == acts_as), other


@pytest.mark.parametrize("flavor", ["llvm20", "llvm22", "llvm23"])
def test_one_recipe_replays_as_each_variant(flavor, tmp_path):
    a = np.ones((8, 8), F32)
    recipes.Recipe.of(explain(tf32_probe, a, a, arch="gfx942")).save(tmp_path / "probe.cbor")
    recipe, texts = recipes.load(tmp_path / "probe.cbor"), set()
    for side, preparation, _ in TF32_VARIANTS:
        variant = {"side": side, "preparation": preparation}
        kernel = explain(tf32_probe, a, a, arch="gfx942", **variant).kernel
        text = recipe.lower("gfx942", flavor, **variant)
        assert text == rocke.lower_kernel_to_llvm(kernel, llvm_flavor=flavor)
        assert ("xf32" in text) == (preparation != "fp32")
        texts.add(text)
    assert len(texts) == 10  # the host's two preparations share a kernel


def test_a_target_without_tf32_says_so():
    a = np.ones((8, 8), F32)
    for arch in ("gfx942", "gfx950", "gfx1151", "sm_90a"):
        said = "computes in fp32" in explain(tf32_probe, a, a, arch=arch).explanation
        assert said == (arch in ("gfx950", "gfx1151"))


@pytest.mark.parametrize(
    ("side", "preparation", "instruction"),
    [(16, "raw", "16x16x8_xf32"), (32, "rne", "32x32x4_xf32"), (32, "fp32", "32x32x2_f32")],
)
def test_the_side_chooses_the_atom(side, preparation, instruction):
    a = np.ones((8, 8), F32)
    plan = explain(tf32_probe, a, a, side=side, preparation=preparation, arch="gfx942")
    assert f"v_mfma_f32_{instruction}" in rocke.compile_kernel(plan.kernel).assembly


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"side": 8}, "16 or 32"),
        ({"preparation": "up"}, "raw, carrier, rne"),
        ({"b": np.ones((7, 8), F32)}, r"\[M, K\] and \[K, N\]"),
        ({"b": np.ones((8, 8), np.float16)}, "must hold float32"),
    ],
)
def test_bad_arguments_are_named(change, message):
    a = np.ones((8, 8), F32)
    with pytest.raises((TypeError, ValueError), match=message):
        tf32_probe(**{"a": a, "b": a, "device": "emu:gfx942", **change})
