"""Compiled kernels with their waits, barriers or s_nops taken out are reported, by kind."""

import re
from functools import cache

import numpy as np
import pytest

import rocke
from emulator.building import (
    FOLDER,
    TARGETS,
    TritonKernel,
    clang_assembly,
    section,
    wave_size,
    without,
)

i32 = np.int32
REMOVED = {
    "missing-wait": r"s_waitcnt |s_wait_(load|ds|km)cnt",
    "race": r"s_barrier",
    "hazard": r"s_nop",
}
# RDNA's hardware supplies the wait states that these kernels need.
DAMAGE = [(a, kind) for a in TARGETS for kind in REMOVED if kind != "hazard" or "gfx9" in a]


def kind_of(launch):
    with pytest.raises(rocke.KernelFault) as raised:
        launch()
    return raised.value.kind


def zeros(count, dtype=np.float32):
    return np.zeros(count, dtype)


def clang_cases(arch):
    """The name, arguments and block size of kernels that use a barrier, then of others."""
    ramp, halves, wave = np.arange(256), zeros(256, np.float16), wave_size(arch)
    with_barriers = [
        ("tiled_matmul", [zeros(256), zeros(256), zeros(256), i32(16)], 256),
        ("softmax", [ramp.astype(np.float32), zeros(256)], 256),
        ("bitonic_sort", [ramp[::-1].copy()], 256),
        ("histogram", [ramp[::-1].astype(np.uint8), zeros(256, i32), i32(256)], 256),
        ("mirror_rounds", [zeros(256, i32)], 256),
    ]
    with_nops = [
        ("atom_matmul", [halves, halves, zeros(256), i32(16)], wave),
        ("wave_scan", [zeros(256, i32), zeros(256, i32)], 256),
        ("transcendentals", [zeros(256), zeros(8 * 256)], 256),
    ]
    return {"race": with_barriers, "hazard": with_nops, "missing-wait": with_barriers + with_nops}


def load(arch, assembly):
    return rocke.device(f"emu:{arch}").load(rocke.assemble(assembly, arch))


@pytest.mark.parametrize(("arch", "kind"), DAMAGE)
def test_damaged_clang_kernels(arch, kind):
    assembly = clang_assembly(FOLDER / "kernels.hip", arch, "-O2")
    whole, damaged = load(arch, assembly), load(arch, without(REMOVED[kind], assembly))
    for name, args, block in clang_cases(arch)[kind]:
        with pytest.raises(rocke.KernelFault) as raised:
            damaged[name].launch(grid=1, block=block, args=args)
        assert raised.value.kind == kind, raised.value
        whole[name].launch(grid=1, block=block, args=args)


@pytest.mark.parametrize("arch", TARGETS)
def test_clang_kernels_with_an_array_one_element_short(arch):
    module = load(arch, clang_assembly(FOLDER / "kernels.hip", arch, "-O2"))
    for name, args, block in clang_cases(arch)["missing-wait"]:
        for i in (i for i, arg in enumerate(args) if isinstance(arg, np.ndarray)):
            short = [*args[:i], args[i][:-1].copy(), *args[i + 1 :]]
            with pytest.raises(rocke.KernelFault, match=f"of argument {i}") as raised:
                module[name].launch(grid=1, block=block, args=short)
            assert raised.value.kind == "out-of-bounds"


@cache
def triton_attention(arch):
    pytest.importorskip("triton")
    from emulator import triton_kernels

    q, k, v = np.random.default_rng(0).standard_normal((3, 100 * 32)).astype(np.float16)
    args = [q, k, v, zeros(100 * 32), i32(100), np.float32(0.25)]
    return TritonKernel(triton_kernels.causal_attention, arch, args, {"BLOCK": 32, "D": 32}), args


@pytest.mark.parametrize(("arch", "kind"), DAMAGE)
def test_damaged_triton_attention(arch, kind):
    kernel, args = triton_attention(arch)
    kernel.launch(4, args, rocke.assemble(kernel.assembly, arch))
    damaged = rocke.assemble(without(REMOVED[kind], kernel.assembly), arch)
    assert kind_of(lambda: kernel.launch(4, args, damaged)) == kind


@pytest.mark.parametrize("arch", TARGETS)
def test_a_finding_gives_tritons_source_line(arch):
    kernel, args = triton_attention(arch)
    with pytest.raises(rocke.KernelFault, match="out-of-bounds") as raised:
        kernel.launch(4, [*args[:3], args[3][:-1], *args[4:]])
    line = int(re.search(r"triton_kernels\.py:(\d+)", str(raised.value))[1])
    assert "tl.store(out" in (FOLDER / "triton_kernels.py").read_text().splitlines()[line - 1]


@pytest.fixture(params=["-gdwarf-4", "-gdwarf-5"])
def racy(request, tmp_path):
    source = tmp_path / "racy.hip"
    source.write_text(
        """extern "C" __attribute__((global)) void racy(int* out) {
        __attribute__((shared)) int cells[128];
        const int thread = __builtin_amdgcn_workitem_id_x();
        cells[thread] = thread;
        out[thread] = cells[127 - thread];
        }"""
    )
    return rocke.assemble(clang_assembly(source, "gfx942", request.param), "gfx942")


def lines_of_race(binary):
    module = rocke.device("emu:gfx942").load(binary)
    with pytest.raises(rocke.KernelFault, match="^race") as raised:
        module["racy"].launch(grid=1, block=128, args=[zeros(128, i32)])
    return sorted(re.findall(r"racy\.hip:(\d+)", str(raised.value)))


def test_a_race_gives_clangs_source_line_for_both_sides(racy):
    assert lines_of_race(racy) == ["4", "5"]


def test_damaged_debug_information_costs_only_the_source_line(racy):
    table = section(racy, b".debug_line")
    lost = 0
    for at in range(racy.index(table), racy.index(table) + len(table)):
        for byte in (b"\0", b"\xff"):
            lost += not lines_of_race(racy[:at] + byte + racy[at + 1 :])
    assert lost > 10
