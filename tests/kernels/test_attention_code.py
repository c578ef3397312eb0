"""What attention's fast kernels compile to."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, normal
from rocke.catalogue.attention import Attention, AttentionBackward, PagedAttention

PTXAS = shutil.which("ptxas") or next(Path("/usr/local").glob("cuda/bin/ptxas"), None)
LONG = {"batch": 4, "heads": 16, "seqlen": 4096, "dtype": "bf16"}


@pytest.mark.parametrize(("arch", "use"), [("gfx942", 0.85), ("gfx950", 0.77)])
def test_the_cdna_loop_has_no_spill_or_bank_conflict_and_keeps_the_matrix_units_busy(arch, use):
    q, k, v = (np.zeros((64, n, 1, 128), BF16) for n in (2048, 1024, 1024))
    random = np.random.default_rng(0)
    for x in (q, k, v):  # only the first workgroup runs
        x[0] = normal(random, x.shape[1:], BF16)
    (run,) = rocke.profile(lambda: rocke.ops.attention(q, k, v, device=f"emu:{arch}"), partial=True)
    assert (run.spills, run.loop.bank_conflicts) == (0, 0)
    assert run.loop.matrix_use > use


@pytest.mark.parametrize(
    ("arch", "problem"),
    [
        ("gfx1151", PagedAttention(**LONG, kv_heads=4)),
        ("gfx1151", PagedAttention(**LONG, kv_heads=4, cache_dtype="fp8e4m3")),
        ("gfx1151", PagedAttention(**LONG, kv_heads=4, seqlen_q=2048)),
        ("gfx1151", Attention(**LONG, head_dim=256)),
        ("gfx1201", PagedAttention(**LONG, kv_heads=4, seqlen_q=2048, head_dim=256)),
        ("gfx1201", AttentionBackward(**LONG)),
        ("gfx942", AttentionBackward(**LONG, head_dim=192, v_head_dim=128)),
        ("gfx942", AttentionBackward(**LONG, head_dim=256)),
    ],
    ids=str,
)
def test_a_default_that_is_short_of_registers_neither_spills_nor_repeats_the_scores(arch, problem):
    plan = problem.plan(arch)
    assert "part=" not in plan.candidates[0].config
    for kernel in plan.kernels:
        used = rocke.analyze_hsaco(rocke.compile_kernel(kernel, arch=arch).hsaco).resources
        assert used.scratch_bytes == 0, kernel.name


@pytest.mark.parametrize("dim", [72, 160, 192, 224, 256])
@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1151", "gfx1201"])
def test_the_forward_pass_does_not_spill_on_amd(arch, dim):
    kernel = Attention(**LONG, head_dim=dim).kernel(arch)
    used = rocke.analyze_hsaco(rocke.compile_kernel(kernel, arch=arch).hsaco).resources
    assert used.scratch_bytes == 0


@pytest.mark.skipif(PTXAS is None, reason="needs ptxas")
@pytest.mark.parametrize(
    "problem",
    [
        Attention(**LONG),
        Attention(**LONG, head_dim=64),
        Attention(**LONG, head_dim=80, causal=True),
        Attention(**LONG, head_dim=256),
        AttentionBackward(**LONG),
        AttentionBackward(**LONG, deterministic=True),
        PagedAttention(**LONG, kv_heads=4, seqlen_q=2048),
        PagedAttention(**LONG, kv_heads=4, seqlen_q=2048, cache_dtype="fp8e4m3"),
        PagedAttention(**LONG, kv_heads=4, seqlen_q=2048, batch_invariant=True),
    ],
    ids=lambda problem: f"{problem.op} {problem}",
)
def test_hopper_runs_wgmma_that_ptxas_does_not_serialise(problem, tmp_path):
    ptx = rocke.compile_kernel(problem.kernel("sm_90a"), arch="sm_90a").hsaco
    assert b"wgmma.mma_async" in ptx
    (tmp_path / "k.ptx").write_bytes(ptx)
    command = [PTXAS, "-arch=sm_90a", "k.ptx", "-o", "k.cubin"]
    done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True, check=True)
    assert done.stdout + done.stderr == ""
