"""An op that needs its whole wave cannot stand under a lane's condition."""

import json
import re

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from rocke.core.arch import ArchTarget
from rocke.core.ir import F16, F32, I32, IRBuilder, PtrType, VectorType
from rocke.core.op_table import packaged_table
from rocke.recipes import FinishedKernel, load

WAVE_OPS = {
    "uniform": lambda b, x: b.uniform(x),
    "shuffle": lambda b, x: b.shuffle(x, 0),
    "read_lane": lambda b, x: b.read_lane(x, 0),
    "ballot": lambda b, x: b.convert(b.ballot(x > 0), I32),
    "butterfly": lambda b, x: b.butterfly(x, 1),
    "sync": lambda b, x: b.sync() or x,
}


def kernel_with(work, control, arch=None):
    """control(b, thread, n, data) gives the loop or branch that holds work(b, data)."""
    b = IRBuilder("probe", arch=arch)
    b.kernel.attrs["max_workgroup_size"] = 256
    out, n = b.param("out", PtrType(I32, "global")), b.param("n", I32)
    thread = b.thread_id_x()
    data = b.global_load(out, thread)
    with control(b, thread, n, data):
        b.global_store(out, thread, work(b, data))
    return b.kernel


def summed(b, x, steps):
    for step in range(steps):
        x = x + b.butterfly(x, 1 << step)
    return x


PARTING = [
    lambda b, t, n, x: b.scf_if(t == 0),
    lambda b, t, n, x: b.scf_if(t < n),
    lambda b, t, n, x: b.scf_if(t < 48),
    lambda b, t, n, x: b.scf_if(x > 0),
    lambda b, t, n, x: b.scf_if((t + 16) // 64 < n),
    lambda b, t, n, x: b.scf_if(b.block_id_x() * 48 + t < n * 64),
    lambda b, t, n, x: b.scf_for(t, n, 256),
    lambda b, t, n, x: b.scf_for(0, x, 1),
    lambda b, t, n, x: b.scf_if(summed(b, x, 4) > 0),
]
WHOLE = [
    lambda b, t, n, x: b.scf_if(n > 0),
    lambda b, t, n, x: b.scf_if(t < 64),
    lambda b, t, n, x: b.scf_if(t // 64 == n),
    lambda b, t, n, x: b.scf_if(t - b.lane_id() < n),
    lambda b, t, n, x: b.scf_if(b.div(b.block_id_x() * 256 + t, 64) < n),
    lambda b, t, n, x: b.scf_if(b.block_id_x() * 256 + t < n * 64),
    lambda b, t, n, x: b.scf_if(b.uniform(x) > 0),
    lambda b, t, n, x: b.scf_if(b.shuffle(x, 0) > 0),
    lambda b, t, n, x: b.scf_for(t, n * 256, 256),
    lambda b, t, n, x: b.scf_for(t // 64, n, 4),
    lambda b, t, n, x: b.scf_if((b.block_id_x() * b.block_dim_x() + t) // 64 < n),
    lambda b, t, n, x: b.scf_if(((b.block_id_x() << 8) | t) >> 6 < n),
    lambda b, t, n, x: b.scf_if((b.block_id_x() * 256 + t) & 64 == 0),
    lambda b, t, n, x: b.scf_for(b.block_id_x() * 256 + t, n * 256, b.grid_dim_x() * 256),
    lambda b, t, n, x: b.scf_if(summed(b, x, 5) > 0),
]


@pytest.mark.parametrize("name", WAVE_OPS)
@pytest.mark.parametrize("control", PARTING)
def test_hopper_refuses_it_at_its_line_and_amd_takes_it(name, control):
    kernel = kernel_with(WAVE_OPS[name], control)
    for backend in ("cpp", "python"):
        with pytest.raises(ValueError, match=rf"test_wave_ops.py:\d+: .* {name} needs every lane"):
            rocke.lower_kernel_to_llvm(kernel, arch="sm_90a", backend=backend)
    assert rocke.lower_kernel_to_llvm(kernel, arch="gfx942")


@pytest.mark.parametrize("control", WHOLE)
def test_a_condition_on_which_the_lanes_agree_is_fine(control):
    for work in WAVE_OPS.values():
        assert rocke.lower_kernel_to_llvm(kernel_with(work, control), arch="sm_90a")


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
def test_a_matrix_instruction_needs_its_whole_wave_on_amd_too(codegen):
    def product(b, x):
        ones = b.const(1, VectorType(F16, 4))
        sums = b.mfma_f32_16x16x16_f16(ones, ones, b.const(0, VectorType(F32, 4)))
        return b.convert(sums[0], I32)

    assert rocke.compile_kernel(kernel_with(product, WHOLE[1], "gfx942"), codegen=codegen)
    with pytest.raises(ValueError, match="mfma_f32_16x16x16_f16 needs every lane"):
        rocke.compile_kernel(kernel_with(product, PARTING[2], "gfx942"), codegen=codegen)


def test_the_table_marks_each_op_whose_ptx_waits_for_its_warp():
    features = ArchTarget.from_gfx("sm_90a").features
    for row in packaged_table().values():
        text = json.dumps([(r.get("ptx"), r.get("llvm")) for r in row.lowerings_on(features)])
        waits = re.search(r"\.sync|\.aligned|\bbar\.|barrier\.cluster", text)
        assert bool(waits) == (row.whole_wave == "ptx"), row.name


def test_a_stored_kernel_loads_and_loses_its_shuffle():
    """The second is what the kernel language once made of wave_id() in a branch."""
    doubtful = FinishedKernel.of(kernel_with(WAVE_OPS["butterfly"], PARTING[3]))
    assert "shfl.sync" in load(doubtful.to_cbor()).lower("sm_90a")
    assert rocke.compile_kernel(load(doubtful.to_cbor()).build("sm_90a"), arch="sm_90a")
    wave_id = kernel_with(lambda b, x: b.uniform(b.thread_id_x() // 32), PARTING[0])
    assert "shfl" not in load(FinishedKernel.of(wave_id).to_cbor()).lower("sm_90a")
    with pytest.raises(ValueError, match="needs every lane"):
        FinishedKernel.of(kernel_with(WAVE_OPS["butterfly"], PARTING[0])).lower("sm_90a")


@rk.kernel
def last_lanes(x: rk.Tensor[rk.i32, 1], out: rk.Tensor[rk.i32, 1]):
    s, one = rk.shared(4, rk.i32), x.load(7, 1)
    if rk.lane_id() == rk.target.wave_size - 1:
        s[rk.wave_id()] = x[rk.wave_id()] + one[0]
    rk.sync()
    out.store(0, s.load())


def test_the_wave_id_and_a_tiles_one_element_serve_in_any_branch(device):
    x, out = np.arange(8, dtype=np.int32), np.zeros(4, np.int32)
    last_lanes(x, out, device=device)
    assert out.tolist() == [7, 8, 9, 10]
    assert not re.search(r"^ {4,}.*uniform", str(last_lanes.build("sm_90a")), re.MULTILINE)


def test_a_single_op_of_the_language_is_checked_too():
    @rk.kernel
    def kernel(x: rk.Tensor[rk.i32, 1]):
        if rk.thread_id() < 3:
            x[rk.thread_id()] = rk.op.butterfly(x[rk.thread_id()], 1)

    assert kernel.build("gfx942")
    with pytest.raises(ValueError, match=r"test_wave_ops.py:\d+: .*butterfly needs every lane"):
        kernel.build("sm_90a")


def test_a_loop_that_takes_its_lanes_one_by_one_runs_on_amd():
    @rk.kernel
    def ranks(x: rk.Tensor[rk.i32, 1], out: rk.Tensor[rk.i32, 1]):
        rk.waves(1)
        own, rank, waiting = x[rk.thread_id()], 0, True
        while waiting:
            waiting = rk.op.uniform(own) != own
            rank += 1
        out[rk.thread_id()] = rank

    x, out = np.arange(64, dtype=np.int32) % 5, np.zeros(64, np.int32)
    ranks(x, out, device="emu:gfx942")
    np.testing.assert_array_equal(out, x + 1)
