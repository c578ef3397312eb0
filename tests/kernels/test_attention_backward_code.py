"""What the backward pass of attention compiles to, and how it fills a GPU."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16
from rocke.catalogue.attention import AttentionBackward

LONG = {"batch": 4, "heads": 16, "seqlen": 4096, "dtype": "bf16", "causal": True}


@pytest.mark.parametrize(
    ("arch", "dims"),
    [
        ("gfx942", (64, 100, 128, 200, 256)),
        ("gfx950", (96, 191, 192, 256)),
        ("gfx1151", (128, 256)),
        ("gfx1201", (224, 256)),
    ],
)
def test_no_head_size_spills_on_amd(arch, dims):
    for dim in dims:
        for kernel in AttentionBackward(**LONG, head_dim=dim).plan(arch).kernels:
            used = rocke.analyze_hsaco(rocke.compile_kernel(kernel, arch=arch).hsaco).resources
            assert (used.scratch_bytes, used.vgpr_spills) == (0, 0), kernel.name


@pytest.mark.parametrize(("arch", "use"), [("gfx942", 0.9), ("gfx950", 0.6)])
def test_both_passes_keep_the_matrix_units_of_cdna_busy(arch, use):
    x, lse = np.zeros((2, 1024, 16, 128), BF16), np.zeros((2, 16, 1024), np.float32)
    runs = rocke.profile(
        lambda: rocke.ops.attention_backward(x, x, x, x, x, lse, device=f"emu:{arch}"), partial=True
    )
    assert min(run.loop.matrix_use for run in runs[1:3]) > use


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_the_keys_of_one_kv_head_are_split_to_fill_the_gpu(arch):
    problem = AttentionBackward(heads=32, kv_heads=1, seqlen=2048, dtype="bf16")
    assert "splits=" in problem.plan(arch).candidates[0].config


@pytest.mark.parametrize("dim", [64, 128])
def test_long_deterministic_passes_on_hopper_sum_integers(dim):
    plan = AttentionBackward(heads=16, seqlen=8192, head_dim=dim, deterministic=True).plan("sm_90a")
    assert all(("fused" in each.config) == ("ordered" in each.config) for each in plan.candidates)
    texts = [rocke.compile_kernel(each, arch="sm_90a").hsaco.decode() for each in plan.kernels[:3]]
    assert ".add.u64" in texts[2]
    assert not any("red.global.add.v4.f32" in text for text in texts)


@pytest.mark.parametrize(("length", "launches"), [(300, 2), (8192, 3)])
def test_hopper_takes_few_launches(length, launches):
    problem = AttentionBackward(heads=16, kv_heads=16, seqlen=length, dtype="bf16")
    assert len(problem.plan("sm_90a").kernels) == launches
