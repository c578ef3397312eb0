"""Under rocke.batch_invariant(), a row's bits do not depend on its batch: GEMM and the row ops."""

import re
import threading
from functools import partial

import numpy as np
import pytest

import rocke
from helpers import checkpoints
from helpers.arrays import BF16, F16, normal, scattered, strided
from helpers.products import E2M1, E4M3, candidates, native_fp8, scales, seeded, values
from rocke import ops, quantize
from rocke.reference import gemm_error, product_error, reduce_error

F32 = np.float32
M, N, K = 72, 80, 768
BY_ROW = ("a", "scale_a", "residual")


def same_bits(x, y):
    return x.shape == y.shape and x.tobytes() == y.tobytes()


def floats(dtype, **more):
    def make(random, device):
        a, b = values(random, (M, K), dtype), values(random, (K, N), dtype, by_columns=True)
        return {"a": a, "b": b, **more}

    return make


def with_epilogue(random, device):
    inputs = {"bias": normal(random, 128, F32), "residual": normal(random, (M, 64), F32)}
    b = values(random, (K, 128), F16)
    return {"a": values(random, (M, K), F16), "b": b, "activation": "swiglu", **inputs}


def fp8_by_row(random, device):
    """A row's scale of zero sends its neighbours in the wave down the slow path too."""
    scale_a = scales(random, (M, 1))
    scale_a[::7] = 0
    tables = {"scale_a": scale_a, "scale_b": scales(random, (1, N)), "alpha": 0.3}
    return floats(native_fp8(device), **tables)(random, device)


def fp8_by_block(random, device):
    tables = {"scale_a": scales(random, (M, K // 128)), "scale_b": scales(random, (K // 128, 1))}
    return floats(native_fp8(device), **tables)(random, device)


def int4_weights(random, device):
    weights = quantize.int4(normal(random, (N, K), F32).T)
    return {"a": values(random, (M, K), BF16), **weights}


def fp8_weights(random, device):
    b = values(random, (K, N), E4M3, by_columns=True)
    return {"a": values(random, (M, K), F16), "b": b, "scale_b": scales(random, (1, N))}


def mxfp4(random, device):
    a, scale_a = quantize.microscaled(normal(random, (M, K), F32) * scales(random, (1, K)), E2M1)
    b, scale_b = quantize.microscaled(normal(random, (N, K), F32), E2M1)
    formats = {"a_format": "fp4", "b_format": "fp4", "scale_a": scale_a, "scale_b": scale_b.T}
    return {"a": quantize.pack(a), "b": quantize.pack(b).T, **formats}


PRODUCTS = {
    "bf16": floats(BF16),
    "f32": floats(F32),
    "tf32": floats(F32, tf32=True),
    **{f.__name__: f for f in (with_epilogue, fp8_by_row, fp8_by_block, int4_weights)},
    **{f.__name__: f for f in (fp8_weights, mxfp4)},
}


@pytest.mark.parametrize("kind", PRODUCTS)
def test_a_row_of_a_product_has_the_same_bits_in_any_batch_and_under_any_candidate(device, kind):
    random = seeded(kind, device)
    given = PRODUCTS[kind](random, device) | {"out_dtype": F32}
    with rocke.batch_invariant():
        whole = ops.gemm(**given, device=device)
        for count in (1, int(random.integers(2, 40))):
            rows = random.choice(M, count, replace=False)
            part = given | {name: given[name][rows] for name in BY_ROW if name in given}
            assert same_bits(ops.gemm(**part, device=device), whole[rows]), count
        configs = random.permutation(candidates(**given, device=device))
        for config in configs[: 2 if rocke.device(device).emulated else 12]:
            assert same_bits(ops.gemm(**given, config=str(config), device=device), whole), config
    if kind != "tf32":
        allowed = product_error(rocke.device(device).arch, given["a"], given["b"])
        del given["out_dtype"]
        assert gemm_error(whole, **given, product_error=allowed) <= 1


def test_a_group_has_the_same_bits_beside_any_others(device):
    random = seeded(device)
    a, b = values(random, (M, K), BF16), values(random, (3, K, N), BF16, by_columns=True)
    how = {"out_dtype": F32, "device": device}
    with rocke.batch_invariant():
        whole = ops.grouped_gemm(a, b, np.array([50, 2, 20], np.int32), **how)
        assert same_bits(ops.grouped_gemm(a[51:52], b, np.int32([0, 1, 0]), **how), whole[51:52])


@pytest.mark.parametrize("kind", checkpoints.KINDS)
def test_a_checkpoint_gives_a_row_the_same_bits_beside_rows_that_are_not_finite(device, kind):
    random = seeded(kind, device)
    experts = (3,) if random.random() < 0.5 else ()
    weight, _ = checkpoints.loaded(random, (*experts, 512, 48), kind)
    a = normal(random, (M, 512), BF16)
    a[20], a[22], a[23] = np.nan, 3e38, 1e-38

    def run(rows, sizes):
        op = partial(ops.grouped_gemm, group_sizes=np.int32(sizes)) if experts else ops.gemm
        return op(rows, **weight, out_dtype=F32, device=device)

    with rocke.batch_invariant():
        assert same_bits(run(a[21:22], [0, 1, 0]), run(a, [9, 60, 3])[21:22])


def test_a_split_sum_has_other_bits_and_is_refused(device):
    given = floats(BF16, out_dtype=F32, device=device)(seeded(), device)
    assert not same_bits(ops.gemm(**given, split_k=1), ops.gemm(**given, split_k=3))
    config = ops.explain(ops.gemm, **given, split_k=3).config
    with rocke.batch_invariant():
        with pytest.raises(ValueError, match="under batch_invariant, K is not split"):
            ops.gemm(**given, split_k=3)
        with pytest.raises(ValueError, match="not batch-invariant: it splits K"):
            ops.gemm(**given, config=config)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1151", "gfx1201", "sm_90a"])
def test_every_kind_of_product_has_an_invariant_kernel(arch):
    weights = [
        "b=bf16[{k},{n}]",
        "b=i8[{k},{n}] scale_b=f32[1,{n}]",
        "b=e4m3[{k},{n}]/[1,{k}] scale_b=f32[{k128},{n128}]",
        *(
            f"b=u8[{{k2}},{{n}}]/[1,{{k2}}] b_format=u4 scale_b=f16[{groups},{{n}}]"
            for groups in (1, 2, 4, "{k128}", "{k32}")
        ),
    ]
    sizes = {"k": 1024, "k2": 512, "k32": 32, "k128": 8, "n": 256, "n128": 2}
    for b in weights:
        for m in (1, 300):
            for gate in ("", "activation=swiglu"):
                text = f"gemm a=bf16[{m},1024] {b.format(**sizes)} {gate} batch_invariant=yes"
                assert rocke._native.plan_text(text, arch).kernel


@pytest.mark.parametrize(
    ("op", "columns", "dtype"),
    [
        ("rms_norm", 2048, BF16),
        ("rms_norm", 128, F16),
        ("layer_norm", 1001, F32),
        ("softmax", 20000, BF16),
        ("mean", 5000, F32),
    ],
)
def test_a_row_op_gives_the_same_bits_in_any_batch_and_layout(device, op, columns, dtype):
    random = seeded(op, columns, device)
    x = normal(random, (9 if columns > 4096 else 70, columns), dtype)
    more = {"axis": -1} if op == "mean" else {}

    def run(rows):
        return getattr(ops, op)(rows, out_dtype=F32, device=device, **more)

    with rocke.batch_invariant():
        whole = run(x)
        assert same_bits(run(x[4:5]), whole[4:5])
        assert same_bits(run(scattered(random, x[2:7])), whole[2:7])
    np.testing.assert_allclose(whole, run(x), rtol=1e-4, atol=1e-6)


def test_a_sum_has_the_same_bits_whichever_of_its_axes_join_or_repeat(device):
    x = normal(seeded(device), (6, 24, 40), F32)
    repeated = np.broadcast_to(x[:, 0, :1], (6, 3000))

    def run(values, axis):
        return ops.sum(values, axis, device=device)

    with rocke.batch_invariant():
        whole = run(x, (1, 2))
        for strides in ((2000, 48, 1), (960, 1, 24)):
            assert same_bits(run(strided(x, strides), (1, 2)), whole), strides
        alone = [run(x[:, row, None].copy(), (0, 2)) for row in range(8)]
        assert same_bits(np.concatenate(alone), run(x, (0, 2))[:8])
        assert same_bits(run(repeated, -1), run(repeated.copy(), -1))
        assert reduce_error(ops.mean(x, None, device=device), "mean", x, None) <= 1
    assert reduce_error(whole, "sum", x, (1, 2)) <= 1


def test_a_row_op_sums_alike_for_any_number_of_rows():
    def orders(option):
        specs = (
            rocke._native.plan_text(f"rms_norm x=bf16[{rows},20480] {option}", "sm_90a").specs
            for rows in (1, 40, 1000, 100000)
        )
        return {tuple(re.findall(r"(?:lanes|chunks|loop|split)=\w+", own[-1][1])) for own in specs}

    assert len(orders("batch_invariant=yes")) == 1 < len(orders(""))
    with pytest.raises(ValueError, match="under batch_invariant, rows of 4096 elements take"):
        rocke._native.plan_text("rms_norm x=f16[1,4096] batch_invariant=1", "gfx942", "loop=yes")


def test_it_holds_in_its_own_thread_until_it_ends():
    x = np.ones((2, 8), F32)

    def is_on():
        return "batch_invariant=yes" in ops.explain(ops.softmax, x, arch="gfx942").call

    seen = []
    with rocke.batch_invariant():
        other = threading.Thread(target=lambda: seen.append(is_on()))
        other.start()
        other.join()
        with rocke.batch_invariant(False):
            seen.append(is_on())
        seen.append(is_on())
    assert [*seen, is_on()] == [False, False, True, False]


def test_the_usual_choice_stands_where_it_is_invariant():
    text = "gemm a=bf16[700,4096] b=bf16[4096,28672]/[1,4096] activation=swiglu"
    usual = rocke._native.plan_text(text, "sm_90a").config
    assert rocke._native.plan_text(f"{text} batch_invariant=yes", "sm_90a").config == usual
