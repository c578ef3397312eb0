"""Split sums that the last workgroup to arrive adds up."""

import re

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, nans
from helpers.products import check, native_fp8, scales, seeded, values
from rocke._arrays import Call
from rocke._invoke import operation
from rocke.core.arch import ArchTarget
from rocke.ops import explain, gemm
from rocke.tuning._problems import Saved

F32 = np.float32
ONE = "one_launch=yes"


def small_tile(device):
    return "tile=32x64x64 atom=16x8x16" if "cuda" in device else "tile=32x64x64"


def in_another_order(device, seed):
    if not rocke.device(device).emulated:
        return device
    return rocke.open_emulator(rocke.device(device).arch, seed=seed, sanitize=False)


@pytest.mark.parametrize("split", ["split_k=3", "split_k=11", "stream_k=yes", "split_last=3"])
def test_one_launch_gives_the_bits_of_two_whoever_is_last(device, split):
    random = seeded(split)
    rounds = 0 if "split_k" in split else rocke.device(device).compute_units * 32
    k = 700 if rounds == 0 else 190
    a, b = values(random, (rounds + 70, k), BF16), values(random, (k, 60), BF16, True)
    config, bias = f"{small_tile(device)} {split}", values(random, (60,), F32)
    assert len(explain(gemm, a, b, config=f"{config} {ONE}", device=device).kernels) == 1
    once = check(a, b, device, config=f"{config} {ONE}", bias=bias)
    for seed, each in enumerate((config, f"{config} {ONE}")):
        where = in_another_order(device, seed)
        again = gemm(a, b, out_dtype=F32, bias=bias, config=each, device=where)
        np.testing.assert_array_equal(again, once)


def test_one_launch_applies_scales_and_the_epilogue_once(device):
    random = seeded()
    dtype = native_fp8(device)
    a, b = values(random, (2, 20, 384), dtype), values(random, (2, 384, 256), dtype, True)
    keywords = {"scale_a": scales(random, (2, 20, 3)), "scale_b": scales(random, (2, 3, 2))}
    keywords |= {"activation": "swiglu", "residual": values(random, (20, 128), F32)}
    ranked = explain(gemm, a, b, split_k=2, device=device, **keywords).candidates
    config = next(each.config for each in ranked if ONE in each.config)
    check(a, b, device, config=config, out_dtype=BF16, **keywords)


def test_the_workspace_may_hold_anything(device):
    on = rocke.device(device)
    a, b = on.upload(np.ones((40, 512), BF16)), on.upload(np.ones((512, 72), BF16))
    config = f"{small_tile(device)} split_k=4 {ONE}"
    random = seeded()
    size = explain(gemm, a, b, config=config, device=device).workspace_bytes
    counts = (np.full(size // 8, count, np.int64).view(np.uint8) for count in (-1, 0, 1, 3))
    for held in (*counts, random.integers(0, 256, size, np.uint8)):
        workspace = on.upload(held)
        for _ in range(2):  # the second meets what the first left
            out = on.upload(nans((40, 72), F32))
            call = Call(on, a=a, b=b, out=out)
            request = operation("gemm").request(call.tensors, {}, config, "llvm")
            request.prepare(on)
            request.run([], workspace, 0)
            assert (Saved.of(out, on).array() == 512).all()


def test_the_same_bits_on_concurrent_streams_and_in_graphs(device):
    if rocke.device(device).emulated:
        pytest.skip("only a GPU has streams and graphs")
    torch = pytest.importorskip("torch")
    place = "cuda:" + device.partition(":")[2]
    a, b = (torch.randn(shape, device=place).bfloat16() for shape in ((70, 8192), (8192, 520)))
    config = f"{small_tile(device)} split_k=13 {ONE}"
    wanted = gemm(a, b, config=config)
    streams, graphs, results = [torch.cuda.Stream(place) for _ in range(4)], [], []
    for _ in streams:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            gemm(a * torch.nan, b, config=config)  # it leaves NaN in the same workspace
            results.append(gemm(a, b, config=config))
    for _ in range(20):
        torch.cuda.synchronize(place)
        direct = []
        for stream, graph, result in zip(streams, graphs, results):
            with torch.cuda.stream(stream):
                result.fill_(torch.nan)
                graph.replay()
                direct.append(gemm(a, b, config=config))
        torch.cuda.synchronize(place)
        assert all(torch.equal(each, wanted) for each in (*results, *direct))


def run_without_fence(arch, fence):
    """The kernel for two slices of one tile, with its first (0) or second (1) fence cut out."""
    a, b = np.ones((32, 128), BF16), np.ones((64, 128), BF16)
    plan = explain(gemm, a, b.T, config=f"tile=32x64x64 split_k=2 {ONE}", arch=arch)
    # The emulator runs one workgroup after the other, so the second's early look at the counter
    # would already see the first's ticket, and its release would then acquire too.
    lines = re.sub(r"atomic_load %\d+", "const [0]", str(plan.kernel)).splitlines()
    fences = [index for index, line in enumerate(lines) if line.strip() == "fence"]
    assert len(fences) == 2
    if fence is not None:
        del lines[fences[fence]]
    built = rocke.compile_kernel(rocke.parse_ir("\n".join(lines)), arch=arch)
    out, i32, i64 = nans((32, 64), BF16), np.int32, np.int64
    arguments = [i32(32), i32(64), i32(128), a, i64(128), i64(1), i32(128)]
    arguments += [b, i64(128), i64(1), i32(128), out, i64(64), i64(1)]
    arguments += [*map(i32, (0, 2, 1, 2, 2)), nans((3, 32, 64), F32), np.zeros(1, i64)]
    kernel = rocke.device(f"emu:{arch}").load(built.hsaco)[built.kernel_name]
    kernel.launch((2,), (4 * ArchTarget.from_gfx(arch).wave_size,), arguments)
    return out, built.assembly


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
def test_both_fences_are_needed_and_reach_the_whole_device(arch):
    out, assembly = run_without_fence(arch, None)
    assert (out == 128).all()
    if arch != "gfx1201":  # each die has its own L2
        before, _, after = assembly.partition("global_atomic_add_x2")
        assert "buffer_wbl2 sc1" in before and "buffer_inv sc1" in after
    for fence in (0, 1) if arch != "gfx1201" else (1,):
        with pytest.raises(rocke.KernelFault) as raised:
            run_without_fence(arch, fence)
        assert raised.value.kind == "race"
