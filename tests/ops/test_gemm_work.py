"""GEMM's epilogues and ways of sharing the work, on each device."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, scattered
from helpers.products import E2M1, E4M3, E8M0, candidates, check, native_fp8, scales, seeded, values
from rocke import quantize
from rocke.ops import explain, gemm, gemm_configs, grouped_gemm

F32 = np.float32

# x * operand0 where row > column, and else x + operand1.
TRIANGLE = """kernel "f" (%0 "r": ptr<f32,global>, %1 "x": f32, %2 "row": i32, %3 "column": i32, \
%4 "p": f32, %5 "q": f32) {
  %6 = cmp_gt %2 %3 : i1
  %7 = fmul %1 %4 : f32
  %8 = fadd %1 %5 : f32
  %9 = select %6 %7 %8 : f32
  store %0 %9 [0, 4]
}"""


def triangle(x, row, column, p, q):
    return np.where(row > column, x * p, x + q)


def tile_of(config):
    return [int(side) for side in config.split()[0].removeprefix("tile=").split("x")]


@pytest.mark.parametrize("activation", ["swiglu", "geglu"])
def test_gated_activations(device, activation):
    random = seeded(activation)
    n = 2 * (75 if activation == "geglu" else 136)
    a, b = values(random, (2, 70, 96), BF16), values(random, (96, n), BF16, activation == "swiglu")
    keywords = {"bias": values(random, (n,), F32), "residual": values(random, (70, n // 2), BF16)}
    largest = gemm_configs(rocke.device(device).arch)[0]
    config = largest if activation == "swiglu" else None
    check(a, b, device, out_dtype=BF16, config=config, activation=activation, **keywords)


@pytest.mark.parametrize("split_k", [1, 2])
def test_a_function_sees_the_rows_and_columns_of_its_own_matrix(device, split_k):
    random = seeded()
    a, b = values(random, (3, 20, 300), F16), values(random, (300, 33), F16)
    operands = (values(random, (20, 1), F32), scattered(random, values(random, (3, 20, 33), F16)))
    keywords = {"operands": operands, "activation": "relu", "residual": values(random, (33,), F16)}
    wanted = check(a, b, device, ir=TRIANGLE, epilogue=triangle, split_k=split_k, **keywords)
    by_columns = nans((3, 33, 20), F32).swapaxes(1, 2)
    gemm(a, b, out=by_columns, epilogue=TRIANGLE, split_k=split_k, device=device, **keywords)
    np.testing.assert_allclose(by_columns, wanted, atol=1e-3)


def test_scales_follow_a_folded_batch_and_a_transposed_result(device):
    random = seeded()
    a, b = values(random, (3, 10, 256), E4M3), values(random, (256, 24), E4M3, True)
    for shape in ((3, 10, 2), (3, 1, 1), (10, 1), (3, 2, 1)):
        keywords = {"scale_a": scales(random, shape), "scale_b": scales(random, (1, 24))}
        wanted = check(a, b, device, **keywords)
    out = gemm(a, b, out=nans((3, 24, 10), F32).swapaxes(1, 2), device=device, **keywords)
    np.testing.assert_allclose(out, wanted, atol=0.02)


def test_a_split_never_reads_what_the_result_held(device):
    a, b = np.ones((17, 2048), BF16), np.ones((2048, 33), BF16)
    for split_k in (2, 5, 1000):
        assert (gemm(a, b, out=nans((17, 33), BF16), split_k=split_k, device=device) == 2048).all()


def test_a_split_applies_the_whole_epilogue_once(device):
    random = seeded()
    a, b = values(random, (2, 40, 700), F16), values(random, (2, 700, 100), F16)
    bias, scale = values(random, (100,), F16), scales(random, (40, 1))
    check(a, b, device, out_dtype=E4M3, split_k=3, bias=bias, activation="swiglu", scale_out=scale)
    out = values(random, (2, 40, 100), F32)
    before = out.copy()
    gemm(a, b, out=out, beta=0.5, residual=out, split_k=3, device=device)
    assert rocke.reference.gemm_error(out, a, b, c=before, beta=0.5, residual=before) <= 1


def test_stream_k_is_right_and_always_gives_the_same_bits(device):
    arch, units = rocke.device(device).arch, rocke.device(device).compute_units
    config = min(gemm_configs(arch), key=lambda text: np.prod(tile_of(text)[:2])) + " stream_k=yes"
    m, n, k = tile_of(config)
    random = seeded()
    a = values(random, (7 * m - 3, 5 * k - 8), F16)
    b = values(random, (5 * k - 8, units // 4 * n - 8), F16, by_columns=True)
    assert len(explain(gemm, a, b, config=config, device=device).kernels) == 2
    out = check(a, b, device, config=config, alpha=2.0)
    again = rocke.open_emulator(arch, seed=3, sanitize=False) if "emu" in device else device
    assert (gemm(a, b, out_dtype=F32, alpha=2.0, config=config, device=again) == out).all()


def test_groups_of_any_size(device):
    random = seeded()
    a, b = values(random, (400, 72), BF16), values(random, (6, 72, 136), BF16, by_columns=True)
    bias = values(random, (6, 136), F32)
    for config in (None, gemm_configs(rocke.device(device).arch)[0]):
        for sizes in ([0, 1, 290, 0, 17, 64], [-5, 399, 2**31 - 1, 2**31 - 1, 0, 3]):
            check(
                a, b, device, out_dtype=BF16, config=config, group_sizes=np.int32(sizes), bias=bias
            )
    assert len(explain(grouped_gemm, a, b, np.int32([1] * 6), device=device).kernels) == 1


@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4"])
def test_gated_groups_with_block_scales(device, format):
    random = seeded(format)
    if format == "fp8":
        a = values(random, (150, 256), native_fp8(device))
        keywords = {"b": values(random, (3, 256, 512), a.dtype, by_columns=True)}
        keywords |= {"scale_a": scales(random, (150, 2)), "scale_b": scales(random, (3, 2, 4))}
    elif format == "int4":
        a, keywords = values(random, (30, 256), F16), quantize.int4(random.random((3, 256, 72)), 64)
    else:
        a, keywords = values(random, (50, 96), E2M1), {"b": values(random, (3, 96, 70), E2M1)}
        keywords |= {"scale_a": scales(random, (3, 50), E8M0).T}
        keywords |= {"scale_b": scales(random, (3, 3, 70), E8M0)}
    sizes = np.int32([3, 0, len(a) - 5])
    check(a, device=device, group_sizes=sizes, activation="swiglu", **keywords)


@pytest.mark.parametrize("arch", rocke._native.known_arches())
def test_every_candidate_without_an_obstacle_can_be_planned(arch):
    random = seeded(arch)
    types = [(F16, F16), (F32, F32), (E4M3, E4M3), (np.int8, np.int8), (BF16, E2M1), (E2M1, E4M3)]
    for left, right in types * 3:
        m, n = random.choice([1, 16, 100, 1024]), random.choice([2, 200, 512])
        k, block = random.choice([256, 2048]), random.choice([16, 32, 128, 256])
        a, b = np.zeros((m, k), left), np.zeros((k, n), right, random.choice(["C", "F"]))
        a = np.asfortranarray(a) if random.random() < 0.3 else a
        keywords = {"arch": arch, "activation": [None, "swiglu"][random.integers(2)]}
        keywords |= {"tf32": left is F32 and block > 32}
        if random.random() < 0.6:
            kind = E8M0 if block == 32 else F32
            keywords |= {"scale_a": np.ones((m, k // block), kind)}
            keywords |= {"scale_b": np.ones((k // block, random.choice([1, n])), kind)}
        ranked = candidates(a, b, None, **keywords)
        for config in random.permutation(ranked)[:12]:
            assert explain(gemm, a, b, config=str(config), **keywords).kernels


def test_a_captured_split_is_right_whatever_its_workspace_held(device):
    if rocke.device(device).emulated:
        pytest.skip("only a GPU captures graphs")
    torch = pytest.importorskip("torch")
    place = "cuda:" + device.partition(":")[2]
    a, b = (
        torch.ones(shape, dtype=torch.bfloat16, device=place) for shape in ((17, 2048), (2048, 33))
    )
    out, noise = torch.empty(17, 33, dtype=a.dtype, device=place), a * torch.nan
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gemm(a, b, out=out, split_k=4)
        gemm(noise, b, split_k=4)  # it takes the same workspace, and leaves NaN there
    for value in (1, 2, 3):
        a.fill_(value)
        out.fill_(torch.nan)
        graph.replay()
        assert (out == 2048 * value).all()


def test_stream_k_shortens_the_last_round_on_a_gpu_of_several_dies():
    """1024 tiles are 3.4 rounds of an MI300X. No workgroup may get a fourth whole tile."""
    a = np.zeros((8192, 1024), np.float16)
    tiles = rocke.ops.gemm_configs("gfx942")[0]
    whole, streamed = (
        rocke.profile(
            lambda config=config: gemm(a, a.T, config=config, device="emu:gfx942"), partial=True
        )[0].cycles
        for config in (tiles, f"{tiles} stream_k=yes")
    )
    assert streamed < 0.95 * whole


FITTED = [
    {"dtype": "bf16"},
    {"dtype": "f16", "layout": "cr", "bias": True},
    {"dtype": "bf16", "layout": "rr", "activation": "swiglu"},
    {"dtype": "fp8", "scales": "block"},
    {"dtype": "fp8", "scales": "row", "residual": True},
    {"dtype": "mxfp4", "prepacked": True},
    {"dtype": "mxfp8"},
    {"dtype": "i8"},
]


@pytest.mark.parametrize("kind", range(len(FITTED)))
def test_the_tiles_that_large_problems_get_are_right_at_the_edges(device, kind):
    """The dispatcher chooses for real sizes, and each choice then runs on a small ragged one."""
    random, on = seeded(kind, device), rocke.device(device)
    fields = FITTED[kind]
    if fields["dtype"] == "fp8":
        fields = fields | {"dtype": np.dtype(native_fp8(device)).name}
    for _ in range(1 if on.emulated else 8):
        m, n, k = (int(2 ** random.uniform(*each)) for each in ((0, 10), (4, 8), (2, 6)))
        plan = rocke.tuning.problem("gemm", m=8 * m, n=64 * n, k=256 * k, **fields).plan(on.arch)
        config = random.choice([each.config for each in plan.candidates[:8] if not each.obstacle])
        rows, columns, depth = tile_of(config)
        if "swap=yes" in config:
            rows, columns = columns, rows
        sizes = {"m": rows + 8, "n": columns // 16 * 16 + 48, "k": 4 * depth + 128}
        assert rocke.tuning.problem("gemm", config=str(config), **sizes, **fields).check(on).passed


def test_block_scales_are_applied_between_the_products_of_a_large_tile():
    a = np.zeros((4096, 2048), E4M3)
    keywords = {"scale_a": np.ones((16, 4096), F32).T, "scale_b": np.ones((16, 32), F32)}
    (launch,) = rocke.profile(lambda: gemm(a, a.T, **keywords, device="emu:gfx950"), partial=True)
    assert "256x256" in launch.kernel
    assert launch.spills == 0 and launch.loop.matrix_use > 0.75


def test_tiles_that_fill_lds_leave_their_scales_in_registers():
    fields = {"dtype": "fp8e4m3fnuz", "scales": "block", "m": 130, "n": 136, "k": 300}
    problem = rocke.tuning.problem("gemm", config="tile=128x128x128 atom=16x16x32", **fields)
    assert problem.check(rocke.device("emu:gfx942")).passed
