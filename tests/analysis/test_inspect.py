"""rocke.analyze_hsaco, on small pieces of assembly and against what clang says of its code."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rocke
from emulator.building import TARGETS, clang, clang_assembly, kernel_text
from emulator.cycle.modelling import looped, mfmas

REGISTER_HUNGRY = Path(__file__).with_name("register_hungry.hip")
ADD = "v_add_f32 v20, v21, v22\n"


def assembled(body, arch="gfx942", **options):
    return rocke.assemble(kernel_text(body, arch, **options), arch)


def analyzed(body, arch="gfx942", **options):
    return rocke.analyze_hsaco(assembled(body, arch, **options)).kernel()


def kinds(isa):
    return {kind: count for kind, count in isa.as_dict().items() if count}


def test_arguments_and_resources_come_from_the_file(tmp_path):
    path = tmp_path / "k.hsaco"
    path.write_bytes(assembled("", pointers=2, lds=1024, scratch=16))
    found = rocke.analyze_hsaco(path)
    assert (found.path, found.arch, found.version) == (path, "gfx942", 5)
    assert [(a.value_kind, a.offset, a.size) for a in found.kernel("k").arguments] == [
        ("global_buffer", 0, 8),
        ("global_buffer", 8, 8),
    ]
    uses = found.resources
    assert (uses.vgpr_count, uses.lds_bytes, uses.scratch_bytes) == (160, 1024, 16)
    assert kinds(found.isa) == {"smem": 2, "s_waitcnt": 1, "other": 1}
    assert found.kernel().main_loop is None


def test_the_mix_of_the_main_loop():
    body = """
    ds_read_b128 v[4:7], v1
    ds_write_b32 v1, v2
    buffer_load_dword v1, s[8:11], 0 offen lds
    global_load_dword v3, v1, s[4:5]
    v_accvgpr_read_b32 v9, a40
    v_smfmac_f32_16x16x32_f16 a[0:3], v[2:3], v[4:7], v8
    s_barrier
    """
    loop = analyzed(ADD + looped(body + mfmas(2)) + ADD).main_loop.isa
    once = ("ds_read", "ds_write", "buffer_load_lds", "global_load", "valu", "s_barrier", "branch")
    assert kinds(loop) == {"mfma": 3, "salu": 2} | dict.fromkeys(once, 1)
    assert (loop.total, loop.accvgpr_read) == (12, 1)


def test_the_main_loop_is_the_one_that_multiplies():
    inner = looped(mfmas(2), label="inner", counter="s21")
    kernel = analyzed(looped(40 * ADD, label="first") + looped(inner + 40 * ADD))
    assert kinds(kernel.main_loop.isa) == {"mfma": 2, "salu": 2, "branch": 1}


def test_a_jump_back_is_not_always_a_loop():
    body = f"s_cbranch_scc1 cold\nback:\n{ADD}s_endpgm\ncold:\n{ADD}s_branch back"
    assert analyzed(body).main_loop is None


def test_a_block_placed_after_a_loop_can_be_part_of_it():
    body = (
        looped(f"s_cbranch_scc1 cold\nback:\n{mfmas(1)}") + f"s_endpgm\ncold:\n{ADD}s_branch back"
    )
    assert kinds(analyzed(body).main_loop.isa) == {"mfma": 1, "valu": 1, "salu": 2, "branch": 3}


@pytest.mark.parametrize("arch", TARGETS)
def test_registers_spills_and_occupancy_are_what_clang_reports(arch):
    assembly = clang_assembly(REGISTER_HUNGRY, arch)
    kernels = rocke.analyze_hsaco(rocke.assemble(assembly, arch)).kernels

    def reported(pattern):
        return [int(number) for number in re.findall(pattern + r": +(\d+)", assembly)]

    assert [k.occupancy.waves_per_simd for k in kernels] == reported("; Occupancy")
    assert [k.resources.vgpr_count for k in kernels] == reported(r"\.vgpr_count")
    assert [k.resources.vgpr_spills for k in kernels] == reported(r"\.vgpr_spill_count")
    assert {k.occupancy.limit for k in kernels} == {"wave slots", "VGPRs", "LDS"}
    assert any(k.resources.vgpr_spills for k in kernels)


@pytest.mark.parametrize(
    ("launch", "workgroups", "limit"),
    [
        ({}, 0, "VGPRs"),
        ({"block": 256}, 3, "VGPRs"),
        ({"block": 256, "shared_bytes": 32768}, 2, "LDS"),
        ({"block": 256, "shared_bytes": 32769}, 1, "LDS"),
        ({"block": 256, "shared_bytes": 65537}, 0, "LDS"),
    ],
)
def test_occupancy_follows_the_launch(launch, workgroups, limit):
    occupancy = rocke.analyze_hsaco(assembled(""), **launch).kernel().occupancy
    assert (occupancy.workgroups, occupancy.limit) == (workgroups, limit)


@pytest.mark.parametrize("launch", [{"block": 0}, {"block": 1025}, {"shared_bytes": -1}])
def test_an_impossible_launch_is_refused(launch):
    with pytest.raises(ValueError, match="takes"):
        rocke.analyze_hsaco(assembled(""), **launch)


@pytest.mark.parametrize("arch", ["gfx906", "gfx1030"])
def test_a_gpu_that_the_emulator_lacks_has_all_but_occupancy(arch, tmp_path):
    command = [clang(), "-x", "hip", "--offload-device-only", f"--offload-arch={arch}", "-O2"]
    command += ["-nogpuinc", "-nogpulib", "--no-gpu-bundle-output", "-o", tmp_path / "k.hsaco"]
    subprocess.run([*command, REGISTER_HUNGRY], check=True)
    found = rocke.analyze_hsaco(tmp_path / "k.hsaco")
    assert found.arch == arch
    assert all(kernel.occupancy is None and kernel.isa.valu > 0 for kernel in found.kernels)
    with pytest.raises(ValueError, match="name one"):
        found.kernel()


def test_a_damaged_file_is_read_or_refused():
    good = np.frombuffer(assembled(looped(mfmas(4) + ADD)), np.uint8)
    random, refused = np.random.default_rng(0), 0
    for _ in range(300):
        damaged = good.copy()
        damaged[random.integers(len(good), size=6)] = random.integers(256, size=6)
        try:
            rocke.analyze_hsaco(damaged.tobytes())
        except ValueError:
            refused += 1
    assert 0 < refused < 300


def test_what_the_emulator_cannot_run_is_listed_if_a_wave_may_reach_it():
    clock = "s_memtime s[8:9]\n"
    assert analyzed(f"{ADD}s_branch end\n{clock}end:").unsupported == ()
    first, second = analyzed(f"{clock}{ADD}v_mov_b32 v1, src_pops_exiting_wave_id").unsupported
    assert (first.text, second.address - first.address) == (clock.strip(), 12)
    assert "does not have the operand src_pops_exiting_wave_id" in second.reason
