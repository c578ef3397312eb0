"""The GEMM under rocKE's names and with its arguments."""

import itertools
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, strided
from rocke import quantize
from rocke.core.lower_llvm import lower_kernel_to_llvm
from rocke.dispatch import GemmRequest, dispatch_gemm_bf16, dispatch_gemm_fp16
from rocke.instances.common.gemm_universal import (
    DataSpec,
    TileSpec,
    TraitSpec,
    UniversalGemmSpec,
    build_universal_gemm,
    is_valid_spec,
)
from rocke.reference import gemm_error

TILE = TileSpec(128, 128, 32, warp_m=2, warp_n=2, warp_tile_m=16, warp_tile_n=16, warp_tile_k=16)
DEMO = UniversalGemmSpec("demo", TILE, TraitSpec(pipeline="compv3", epilogue="default"))


def spec_for(device, trait, **fields):
    arch = rocke.device(device).arch
    tile = TileSpec(64, 64, 32, 2, 2, 1, 16, 8 if arch == "sm_90a" else 16, 16)
    wave = 64 if arch.startswith("gfx9") else 32
    return UniversalGemmSpec("test", tile, trait, wave_size=wave, **fields)


def launch(spec, device, a, b, c, *strides):
    device = rocke.device(device)
    artifact = rocke.compile_kernel(build_universal_gemm(spec, device.arch))
    assert artifact.kernel_name == spec.kernel_name()
    (m, k), n = a.shape[-2:], c.shape[-1]
    grid = (
        -(-n // spec.tile.tile_n),
        -(-m // spec.tile.tile_m),
        len(c) if strides else spec.trait.split_k,
    )
    numbers = map(np.int32, (m, n, k, *strides))
    kernel = device.load(artifact.hsaco)[artifact.kernel_name]
    kernel.launch(grid=grid, block=(spec.block_size, 1, 1), args=[a, b, c, *numbers])


def test_a_stored_spec_with_packed_arguments_builds_the_same_kernel():
    text = "arguments=packed a=r8 b=r8 c=r8 interleave=yes store=direct swizzle=no"
    stored = rocke._native.build_family("gemm", text + " schedule=single stages=1", "gfx950")
    ours = build_universal_gemm(DEMO, "gfx950")
    assert rocke.print_ir(stored).replace(stored.name, ours.name) == rocke.print_ir(ours)


@pytest.mark.skipif(not (shutil.which("llc-22") or shutil.which("llc")), reason="needs llc 22")
def test_stock_llc_compiles_the_text(tmp_path):
    text = lower_kernel_to_llvm(build_universal_gemm(DEMO, arch="gfx950"), arch="gfx950")
    command = [shutil.which("llc-22") or "llc", "-mcpu=gfx950", "-o", "-"]
    done = subprocess.run(command, input=text, text=True, capture_output=True, check=True)
    assert "v_mfma_f32_16x16x16_f16" in done.stdout
    assert done.stderr == ""


@pytest.mark.parametrize(
    "trait",
    [
        TraitSpec(),
        TraitSpec(pipeline="mem", epilogue="default", lds_k_pad=8, waves_per_eu=2),
        TraitSpec(pipeline="compv3", lds_swizzle=True, chiplet_swizzle=True, persistent=True),
        TraitSpec(scheduler="interwave", direct_to_lds=True, lds_swizzle=True),
    ],
    ids=lambda trait: f"{trait.pipeline}-{trait.scheduler}",
)
def test_packed_arguments_work_at_any_alignment(device, trait):
    spec = spec_for(device, trait)
    if trait.direct_to_lds:
        if spec.wave_size != 64:
            pytest.skip("only CDNA loads into LDS")
        spec = replace(spec, tile=replace(spec.tile, tile_m=128))
    random = np.random.default_rng(0)
    for m, n, k, offset in [(136, 72, 104, 0), (65, 67, 33, 0), (64, 64, 64, 1)]:
        a, b = (strided(normal(random, (rows, k), F16), offset=offset) for rows in (m, n))
        c = nans((m, n), F16, offset=offset)
        launch(spec, device, a, b, c)
        assert gemm_error(c, a, b.T) <= 1
        assert only_wrote_inside(c)


def test_a_batch_in_other_layouts_and_types(device):
    data = DataSpec("bf16", "bf16", "fp32", layout="CRC")
    random = np.random.default_rng(0)
    a, b = (normal(random, (3, 40, rows), BF16).swapaxes(1, 2) for rows in (72, 80))
    c = nans((3, 80, 72), np.float32).swapaxes(1, 2)
    spec = spec_for(device, TraitSpec(), data=data, batched=True)
    launch(spec, device, a, b, c, 72 * 40, 80 * 40, 72 * 80)
    assert gemm_error(c, a, b.swapaxes(1, 2)) <= 1


def test_slices_of_k_add_into_c_and_b_may_be_preshuffled(device):
    random = np.random.default_rng(0)
    a, b = normal(random, (70, 168), F16), normal(random, (100, 168), F16)
    spec = spec_for(device, TraitSpec(split_k=4, preshuffle_b=True))
    c = strided(np.zeros((70, 100), np.float32))
    launch(spec, device, a, quantize.preshuffle(b, 64, 32), c)
    assert gemm_error(c, a, b.T) <= 1
    assert only_wrote_inside(c)


def test_a_dispatched_kernel_runs_on_its_grid(device):
    arch = rocke.device(device).arch
    result = dispatch_gemm_bf16(GemmRequest(100, 200, 72, arch, "bf16"))
    assert "100x200x72" in result.explanation
    assert result.build().block_size == result.block[0]
    random = np.random.default_rng(0)
    a, b, c = (
        normal(random, (100, 72), BF16),
        normal(random, (200, 72), BF16),
        nans((100, 200), BF16),
    )
    artifact = rocke.compile_kernel(result.build())
    kernel = rocke.device(device).load(artifact.hsaco)[artifact.kernel_name]
    kernel.launch(result.grid, result.block, [a, b, c, *map(np.int32, (100, 200, 72))])
    assert gemm_error(c, a, b.T) <= 1


@pytest.mark.parametrize("arch", rocke._native.known_arches())
def test_every_request_gets_a_kernel_and_a_grid_that_fits(arch):
    sides = (0, 1, 16, 33, 100, 4097, 32000, 2**24 + 1)
    built = set()
    for m, n, k in itertools.product(sides, sides, (0, 1, 100, 4096)):
        result = dispatch_gemm_fp16(GemmRequest(m, n, k, arch))
        assert all(1 <= side <= 65535 for side in result.grid)
        tile = result.spec.tile
        covered = result.grid[0] * tile.tile_n >= n and result.grid[1] * tile.tile_m >= m
        assert covered or result.spec.trait.persistent
        if result.spec not in built:
            built.add(result.spec)
            assert result.build().block_size == result.block[0]


@pytest.mark.parametrize(("m", "n", "k"), [(16, 32000, 100), (0, 5, 8)])
def test_a_tile_too_small_for_loads_into_lds_is_dispatched_without_them(m, n, k):
    result = dispatch_gemm_fp16(GemmRequest(m, n, k, "gfx950"))
    random = np.random.default_rng(0)
    a, b, c = normal(random, (m, k), F16), normal(random, (n, k), F16), nans((m, n), F16)
    artifact = rocke.compile_kernel(result.build())
    kernel = rocke.device("emu:gfx950").load(artifact.hsaco)[artifact.kernel_name]
    kernel.launch(result.grid, result.block, [a, b, c, *map(np.int32, (m, n, k))])
    assert gemm_error(c, a, b.T) <= 1


@pytest.mark.parametrize("arch", rocke._native.known_arches())
def test_a_large_request_gets_a_large_valid_tile(arch):
    spec = dispatch_gemm_fp16(GemmRequest(8192, 8192, 8192, arch)).spec
    assert spec.tile.tile_m >= 128
    assert is_valid_spec(spec, arch) == (True, "ok")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"wave_size": 32}, "wave_size is 32"),
        ({"block_size": 128}, "block_size is 128"),
        ({"tile": replace(TILE, warp_k=2), "block_size": 0}, "warp_k is 2"),
        ({"tile": replace(TILE, tile_m=2**40)}, "tile cannot be"),
        ({"tile": replace(TILE, warp_tile_k=32)}, "no 16x16x32 atom"),
        ({"tile": replace(TILE, tile_k=256)}, "bytes of LDS"),
        ({"trait": TraitSpec(pipeline="v9")}, "mem, compv3, compv4"),
        ({"trait": TraitSpec(split_k=0)}, "split_k"),
        ({"data": DataSpec(dtype_acc="fp16")}, "dtype_acc"),
        ({"data": DataSpec(dtype_b="bf16")}, "f16 and bf16"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(change, reason):
    spec = replace(DEMO, **change)
    valid, why = is_valid_spec(spec, "gfx942")
    assert not valid
    assert reason in why
    with pytest.raises(ValueError, match=reason):
        build_universal_gemm(spec, "gfx942")


def test_a_kernel_is_refused_on_another_target():
    with pytest.raises(ValueError, match="gfx950"):
        rocke.compile_kernel(build_universal_gemm(DEMO, "gfx950"), arch="gfx1201")


@pytest.mark.parametrize("name", ['a"b\\ c', "x\n@y = ;", "../名", "9", "\0"])
def test_a_name_stays_text(name):
    spec = replace(spec_for("emu:gfx942", TraitSpec()), name=name)
    artifact = rocke.compile_kernel(build_universal_gemm(spec, "gfx942"))
    assert rocke.device("emu:gfx942").load(artifact.hsaco).kernel_names == [spec.kernel_name()]
