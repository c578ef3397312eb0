"""Depth, copy engine and schedule are chosen apart, in GEMM and in attention."""

import re
from itertools import product

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered
from helpers.attention import checked_forward, pick, seeded
from helpers.devices import shuffled
from rocke import ops, reference

ENGINES = {
    "gfx942": ("registers", "direct", "elements"),
    "gfx950": ("registers", "direct", "elements"),
    "gfx1151": ("registers", "elements"),
    "gfx1201": ("registers", "elements"),
    "sm_90a": ("registers", "async", "tma", "elements"),
}
SCHEDULES = {
    "amdgpu": ("lockstep", "pingpong"),
    "sm_90a": ("lockstep", "specialized", "specialized alternate=yes"),
}


def pipelines(arch, random, depths=(1, 2, 3, 4, 5), each=1):
    """Every schedule with every engine, each at some of the depths."""
    for schedule, engine in product(SCHEDULES.get(arch, SCHEDULES["amdgpu"]), ENGINES[arch]):
        for stages in random.choice(depths, each, replace=False):
            yield f"schedule={schedule} copy={engine} stages={stages}"


def gemm_configs(arch, random):
    if arch != "sm_90a":
        return [f"tile=64x64x32 {each}" for each in pipelines(arch, random)]
    tiles = ("tile=64x64x64 waves=4x2 atom=16x8x16", "tile=128x64x64 waves=2x1 atom=64x64x16")
    return [f"{tile} {each}" for tile in tiles for each in pipelines(arch, random, each=2)]


def attention_configs(arch, random, backward=False):
    for each in pipelines(arch, random, depths=(1, 2, 3)):
        if backward and ("pingpong" in each or "alternate" in each):
            continue
        if "pingpong" in each:
            each = each.replace("stages=1", "stages=4")
        yield f"tile=128x32 atom=64 {each}" if "specialized" in each else f"tile=64x16 {each}"


def check_gemm(device, config, random, aligned, k):
    m, n = random.integers(5, 20, 2) * 8 - (0 if aligned else random.integers(0, 8, 2))
    a = scattered(random, normal(random, (m, k), F16), aligned)
    b = scattered(random, normal(random, (k, n), F16), aligned)
    out = nans((m, n), F16)
    ops.gemm(a, b, out=out, config=config, device=shuffled(device))
    assert reference.gemm_error(out, a, b) <= 1, (config, k)
    assert only_wrote_inside(out)


@pytest.mark.parametrize("aligned", [True, False])
def test_a_gemm_is_right_under_every_pipeline(device, aligned):
    random = seeded("gemm", device, aligned)
    for config in gemm_configs(rocke.device(device).arch, random):
        if aligned or "copy=tma" not in config:
            k = pick(random, 8, 200, 456, 712) - (0 if aligned else pick(random, 1, 2, 4))
            check_gemm(device, config + pick(random, "", " persistent=yes"), random, aligned, k)


@pytest.mark.parametrize("stages", [3, 4])
def test_a_deep_gemm_takes_any_number_of_steps(device, stages):
    arch = rocke.device(device).arch
    atom = "16x8x16" if arch == "sm_90a" else "16x16x16"
    random = seeded("steps", stages)
    engines = [each for each in ENGINES[arch] if each != "elements"]
    for engine, steps in product(engines, range(1, 8)):
        config = f"tile=64x64x64 atom={atom} stages={stages} copy={engine}"
        check_gemm(device, config, random, True, 64 * steps - 8)


def attention_inputs(random):
    return [normal(random, (1, n, 1, 64), BF16) for n in (140, 170, 170)]


def test_attention_is_right_under_every_pipeline(device):
    random = seeded("forward", device)
    q, k, v = attention_inputs(random)
    for config in attention_configs(rocke.device(device).arch, random):
        checked_forward(shuffled(device), q, k, v, config, causal=True)


def test_the_gradients_of_attention_are_right_under_every_pipeline(device):
    random = seeded("backward", device)
    q, k, v = attention_inputs(random)
    out, lse = reference.attention(q, k, v, causal=True)
    args = normal(random, q.shape, BF16), q, k, v, out.astype(BF16), lse.astype(np.float32)
    configs = list(attention_configs(rocke.device(device).arch, random, backward=True))
    for config in [pick(random, *configs)] if device.startswith("emu") else configs:
        gradients = ops.attention_backward(*args, causal=True, config=config, device=device)
        assert reference.attention_backward_error(gradients, *args[:4], causal=True) <= 1, config


@pytest.mark.parametrize(
    ("arch", "copy"),
    [("gfx950", "registers"), ("gfx950", "direct"), ("gfx942", "direct"), ("gfx1201", "registers")],
)
def test_more_stages_keep_more_loads_in_flight_and_take_fewer_cycles(arch, copy):
    a = np.zeros((64, 2048), F16)

    def profile(stages):
        config = f"tile=64x64x32 stages={stages} copy={copy}"
        (run,) = rocke.profile(lambda: ops.gemm(a, a.T, config=config, device=f"emu:{arch}"))
        return run

    two, three, four = map(profile, (2, 3, 4))
    assert four.cycles < three.cycles < 0.8 * two.cycles
    for run in (three, four):
        waits = re.findall(r"(?:vmcnt\(|loadcnt )(\w+)", run.loop.listing())
        assert waits
        assert min(int(count, 0) for count in waits) > 0


def ptx(config, a, b):
    (kernel,) = ops.explain(ops.gemm, a, b, config=config, arch="sm_90a").kernels
    return rocke.compile_kernel(kernel, arch="sm_90a").hsaco.decode()


def test_a_portable_gemm_copies_asynchronously_whatever_is_aligned_for_it():
    config = "tile=64x64x32 atom=16x8x16 copy=async stages=4"
    a = np.zeros((128, 256), F16)
    text = ptx(config, a, a.T)
    assert "cp.async.cg" in text
    assert "cp.async.wait_group 2" in text
    assert "ld.global" not in text
    odd = np.zeros((128, 257), F16)[:, 1:]
    assert all(each in ptx(config, a, odd.T) for each in ("cp.async.cg", "ld.global"))


@pytest.mark.parametrize(
    ("arch", "config", "message"),
    [
        ("gfx950", "copy=async", "gfx950 has no cp.async"),
        ("gfx950", "schedule=specialized", "no barriers in LDS"),
        ("gfx950", "copy=direct pad=8", "cannot pad"),
        ("gfx950", "stages=0", "1 to 32 stages"),
        ("gfx950", "tile=128x128x64 stages=20", "20 stages would hold 608 registers"),
        ("gfx950", "tile=128x128x64 stages=6 copy=direct", "196608 bytes of LDS"),
        ("gfx950", "tile=96x96x32 waves=3x1 schedule=pingpong", "even number of waves"),
        ("gfx1201", "copy=direct", "no loads into LDS"),
        ("sm_90a", "atom=16x8x16 schedule=pingpong", "no priorities among waves"),
        ("sm_90a", "atom=16x8x16 alternate=yes", "alternate needs the specialized schedule"),
        ("sm_90a", "atom=16x8x16 schedule=specialized copy=async cluster=2", "with TMA"),
    ],
)
def test_what_the_hardware_cannot_do_is_refused_with_the_reason(arch, config, message):
    a = np.zeros((256, 256), F16)
    with pytest.raises(ValueError, match=message):
        ops.explain(ops.gemm, a, a.T, config=config, arch=arch)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("stages=1", "schedule=single stages=1"),
        ("schedule=single", "schedule=single stages=1"),
        ("schedule=lockstep", "schedule=double"),
        ("schedule=lockstep stages=3", "schedule=double stages=3"),
    ],
)
def test_single_and_double_are_depths_of_lockstep(given, meant):
    a = np.zeros((256, 256), F16)
    first, second = (
        ops.explain(ops.gemm, a, a.T, config=each, arch="gfx950").kernels[0]
        for each in (given, meant)
    )
    assert str(first) == str(second)


@pytest.mark.parametrize(("schedule", "stages"), [("single", 3), ("double", 1)])
def test_a_depth_that_contradicts_the_schedule_is_refused_in_either_order(schedule, stages):
    a = np.zeros((256, 256), F16)
    words = [f"schedule={schedule}", f"stages={stages}"]
    for config in (" ".join(words), " ".join(words[::-1])):
        with pytest.raises(ValueError, match=f"{schedule} cannot have {stages} stages"):
            ops.explain(ops.gemm, a, a.T, config=config, arch="gfx950")
