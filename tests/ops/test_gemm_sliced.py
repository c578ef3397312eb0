"""The kernel for very small results, whose waves divide K among them."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16
from helpers.products import candidates, check, native_fp8, scales, seeded, values
from rocke.ops import explain, gemm

F32 = np.float32
CDNA = ["emu:gfx90a", "emu:gfx942", "emu:gfx950"]


def sliced(a, b, device, **keywords):
    configs = [each for each in candidates(a, b, device, **keywords) if "sliced=yes" in each]
    assert configs
    return configs


@pytest.mark.parametrize("device", CDNA)
@pytest.mark.parametrize("dtype", [BF16, np.float16, F32, np.int8])
def test_every_type_on_ragged_sizes(device, dtype):
    random = seeded(f"{device} {dtype}")
    for m, n, k in ((19, 21, 16 * 163), (3, 70, 48), (17, 1, 4096)):
        a, b = values(random, (m, k), dtype), values(random, (k, n), dtype, True)
        config = str(random.choice(sliced(a, b, device)))
        wanted = check(a, b, device, config=config)
        if device != "emu:gfx90a":  # it has no direct code generator
            direct = gemm(a, b, out_dtype=F32, config=config, device=device, codegen="direct")
            np.testing.assert_array_equal(direct, wanted)


def test_every_tile_is_right_and_gives_the_same_bits_in_any_order_of_waves():
    random = seeded()
    a, b = values(random, (17, 2056), BF16), values(random, (2056, 18), BF16, True)
    configs = sliced(a, b, "emu:gfx950")
    assert len(configs) == 25
    shuffled = rocke.open_emulator("gfx950", seed=5, sanitize=False)
    for config in configs:
        once = check(a, b, "emu:gfx950", config=config)
        again = gemm(a, b, out_dtype=F32, config=config, device=shuffled)
        np.testing.assert_array_equal(again, once)


@pytest.mark.parametrize("device", CDNA[1:])
def test_batches_scales_and_the_epilogue(device):
    random = seeded(device)
    dtype = native_fp8(device)
    a, b = values(random, (3, 5, 1200), dtype), values(random, (3, 1200, 22), dtype, True)
    keywords = {"scale_a": scales(random, (3, 5, 1)), "scale_b": scales(random, (3, 1, 22))}
    keywords |= {"bias": values(random, (22,), F32), "residual": values(random, (5, 22), F32)}
    keywords |= {"activation": "gelu", "alpha": 0.5}
    for config in sliced(a, b, device, **keywords)[::4]:
        check(a, b, device, config=config, out_dtype=BF16, **keywords)


@pytest.mark.parametrize("device", CDNA[1:])
def test_a_result_in_place_is_added_once(device):
    a, b = np.ones((6, 512), BF16), np.ones((10, 512), BF16).T
    for config in sliced(a, b, device)[::3]:
        out = np.full((6, 10), 3, F32)
        gemm(a, b, out=out, beta=2, residual=out, config=config, device=device)
        assert (out == 512 + 6 + 3).all()


def test_a_nan_stays_in_its_row_and_column():
    a, b = np.ones((4, 2048), BF16), np.ones((8, 2048), BF16).T
    a[1, 40], b[1000, 6] = np.nan, np.inf
    wanted = np.full((4, 8), 2048, F32)
    wanted[:, 6], wanted[1] = np.inf, np.nan
    for config in sliced(a, b, "emu:gfx950"):
        got = gemm(a, b, out_dtype=F32, config=config, device="emu:gfx950")
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("device", CDNA[1:])
def test_the_dispatcher_takes_it_for_a_router(device):
    plan = explain(gemm, np.zeros((4, 4096), BF16), np.zeros((128, 4096), BF16).T, device=device)
    assert "sliced=yes" in plan.config
    assert (len(plan.kernels), plan.workspace_bytes) == (1, 0)


@pytest.mark.parametrize(
    ("more", "keywords", "message"),
    [
        ("stages=3", {}, "no settings but tile, waves and atom"),
        ("split_k=2", {}, "no other way to split"),
        ("", {"split_k": 2}, "no other way to split"),
        ("tile=32x4x64", {}, "powers of two up to 16"),
        ("tile=4x3x64", {}, "powers of two up to 16"),
        ("tile=4x4x48", {}, "32 times a number up to 8"),
        ("waves=2x4", {}, "needs waves=1x4"),
        ("atom=32x32x16", {}, "needs atom=16x16x32"),
        ("", {"activation": "swiglu"}, "no groups, gate"),
        ("", {"device": "emu:gfx1201"}, "needs MFMA"),
    ],
)
def test_what_it_cannot_do_is_refused(more, keywords, message):
    a, b = np.zeros((4, 512), BF16), np.zeros((8, 512), BF16).T
    config = f"tile=4x4x64 waves=1x8 atom=16x16x32 sliced=yes {more}"
    with pytest.raises(ValueError, match=message):
        gemm(a, b, config=config, **{"device": "emu:gfx950"} | keywords)


@pytest.mark.parametrize("device", CDNA)
def test_a_later_matrix_of_a_batch_may_be_misaligned(device):
    random = seeded(device)
    a = values(random, (2, 3 * 4 * 512 + 1), np.float16)[:, :-1].reshape(2, 3, 1, 4, 512)
    b = values(random, (2, 1, 3, 8, 512), np.float16).swapaxes(-1, -2)
    assert "sliced=yes" in explain(gemm, a, b, device=device).config
    check(a, b, device)


def test_an_operand_that_is_not_contiguous_along_k_is_copied():
    random = seeded()
    a, b = values(random, (8, 512), BF16, True), values(random, (512, 24), BF16)
    check(a, b, "emu:gfx950", config="tile=4x4x64 waves=1x8 atom=16x16x32 sliced=yes")


@pytest.mark.parametrize("shape", [(65540, 8), (2, 32771, 8)])
def test_more_tiles_than_one_axis_of_a_grid_holds(shape):
    a = seeded().integers(-4, 5, shape).astype(np.float16)
    b = seeded().integers(1, 5, (*shape[:-2], 8, 1)).astype(np.float16)
    out = np.ones((*shape[:-1], 1), F32)
    config = "tile=1x1x32 waves=1x4 atom=16x16x32 sliced=yes"
    device = rocke.open_emulator("gfx950", sanitize=False)
    gemm(a, b, out=out, beta=1, config=config, device=device)
    np.testing.assert_array_equal(out, a.astype(F32) @ b + 1)
