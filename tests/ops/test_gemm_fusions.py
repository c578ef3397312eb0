"""A product with several b, and with a norm before it."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16
from rocke import quantize
from rocke._arrays import placeholder
from rocke.catalogue.gemm import gemm_error
from rocke.catalogue.rows import norm_error
from rocke.ops import explain, gemm, layer_norm, rms_norm

F16, F32 = np.float16, np.float32


def aligned(x):
    room = np.zeros(x.nbytes + 16, np.uint8)
    copy = room[-room.ctypes.data % 16 :][: x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def normal(random, shape, dtype=BF16):
    return aligned(random.standard_normal(shape).astype(dtype))


def matrices(random, k, widths, dtype=BF16, batch=()):
    return tuple(normal(random, (*batch, n, k), dtype).swapaxes(-1, -2) for n in widths)


def check(device, a, b, config=None, **keywords):
    result = gemm(a, b, device=device, config=config, **keywords)
    keywords.pop("out_dtype", None)
    assert gemm_error(result, a, b, **keywords) <= 1
    return result


def test_several_b_give_the_product_with_their_concatenation(device):
    random = np.random.default_rng(0)
    a, (b, b1, _) = normal(random, (2, 35, 72)), matrices(random, 72, (40, 9, 0))
    parts = (b, b1, normal(random, (72, 17)))
    bias = (normal(random, 40), None, normal(random, (35, 17), F32))
    residual = normal(random, (2, 35, 66))
    result = check(device, a, parts, bias=bias, residual=residual, activation="relu")
    assert gemm_error(result, a, parts, residual=residual, activation="relu") > 1


@pytest.mark.parametrize("widths", [(24, 24), (0, 10, 38)])
def test_a_gate_is_the_first_half_of_all_the_columns(device, widths):
    random = np.random.default_rng(1)
    a, b = normal(random, (2, 35, 40)), matrices(random, 40, widths, batch=(2,))
    bias = tuple(normal(random, n) for n in widths)
    check(device, a, b, bias=bias, activation="swiglu", residual=normal(random, 24))


def test_a_function_is_told_the_column_of_the_whole_result(device):
    @rocke.lang.kernel
    def numbered(x, row, column):
        return x + column

    random = np.random.default_rng(2)
    a, b = normal(random, (3, 32)), matrices(random, 32, (16, 24))
    result = gemm(a, b, epilogue=numbered, device=device)
    assert gemm_error(result, a, b, epilogue=lambda x, row, column: x + column) <= 1


def test_scales_are_for_the_columns_of_all_the_b(device):
    random = np.random.default_rng(3)
    a = normal(random, (3, 128), F16)
    keywords = quantize.int4(normal(random, (128, 48), F32), group_size=32)
    whole = keywords.pop("b")
    check(device, a, (whole[:, :32].copy("F"), whole[:, 32:].copy("F")), **keywords)


@pytest.mark.parametrize(("norm", "dtype"), [("rms", BF16), ("layer", F32)])
def test_the_rows_of_a_are_normalised_first(device, norm, dtype):
    random = np.random.default_rng(4)
    a, b = (
        normal(random, (2, 19, 44), dtype) + np.ones(1, dtype),
        matrices(random, 44, (24,), dtype)[0],
    )
    keywords = {"norm": norm, "norm_weight": normal(random, 44), "norm_bias": normal(random, 44)}
    result = check(device, a, b, **keywords, norm_eps=0.5, norm_offset=1.0)
    assert gemm_error(result, a, b, **keywords, norm_eps=0.5) > 1
    assert gemm_error(result, a, b, **keywords, norm_offset=1.0) > 1


@pytest.mark.parametrize("norm", [rms_norm, layer_norm])
def test_an_offset_is_added_to_a_norms_weight_in_float32(device, norm):
    random = np.random.default_rng(5)
    x, weight = normal(random, (3, 40), F32), (normal(random, 40, F32) / 1024).astype(BF16)
    result = norm(x, weight, offset=1.0, device=device)
    assert norm_error(result, x, weight, layer=norm is layer_norm, offset=1.0) <= 1
    assert norm_error(result, x, weight + np.ones(1, BF16), layer=norm is layer_norm) > 1


def test_a_row_has_the_same_bits_in_any_batch(device):
    random = np.random.default_rng(6)
    a, b = normal(random, (40, 256)), matrices(random, 256, (32, 32))
    keywords = {"norm": "rms", "norm_weight": normal(random, 256), "activation": "swiglu"}
    with rocke.batch_invariant():
        few, many = (gemm(rows, b, device=device, **keywords) for rows in (a[:1], a))
    assert few.tobytes() == many[:1].tobytes()


A, B, GAIN = np.zeros((2, 32), F16), np.zeros((32, 16), F16), np.zeros(32, F16)


@pytest.mark.parametrize(
    ("a", "b", "keywords", "message"),
    [
        (A, (B,) * 4, {}, "a tuple of 1 to 3"),
        (A, (B, B[:16]), {}, "only their last axes may differ"),
        (A, (B, B.astype(F32)), {}, "b1 holds float32"),
        (A, (B, B), {"bias": GAIN}, "bias is a tuple of 2"),
        (A, (B, B), {"bias": (None, GAIN)}, "bias1 has shape"),
        (A, (B[:, :8], B, B[:, :8]), {"scale_b": np.ones((1, 2), F32)}, "inside a block"),
        (A, B, {"norm": "batch"}, '"rms" or "layer"'),
        (A, B, {"norm_weight": GAIN}, "norm_weight needs norm"),
        (A, B, {"norm": "rms", "norm_weight": GAIN[:8]}, "norm_weight has shape"),
        (A, B, {"norm": "rms", "norm_offset": 1.0}, "norm_offset is added to norm_weight"),
        (A, B, {"norm": "rms", "norm_eps": -1.0}, "norm_eps is -1"),
        (A.astype(np.int8), B, {"norm": "rms"}, "an a that is normalised"),
        (A, B, {"config": "joined=yes"}, "joined is for several b"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(a, b, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        explain(gemm, a, b, arch="gfx942", **keywords)


def one_launch(tokens, rows=32, step=128, waves=2, stages=2, *, parts=1, norm=None):
    return (
        f"tile={tokens}x{rows}x{step} waves=1x{waves} stages={stages} streamed=yes "
        f"joined={'yes' if parts > 1 else 'no'} normalizes={'yes' if norm else 'no'}"
    )


def check_streamed(device, a, b, shape, **keywords):
    config = one_launch(*shape, parts=len(b), norm=keywords.get("norm"))
    return check(device, a, b, config, out_dtype=F32, **keywords)


@pytest.mark.parametrize(
    ("m", "k", "shape", "norm", "dtype"),
    [
        (1, 512, (1, 16, 128, 8, 1), "rms", BF16),
        (3, 1352, (4, 32, 256, 3, 2), "layer", F16),
        (37, 264, (32, 32, 128, 2, 1), "rms", F16),
        (2, 1024, (2, 16, 512, 4, 2), "layer", BF16),
    ],
)
def test_one_launch_normalises_for_three_b(device, m, k, shape, norm, dtype):
    random = np.random.default_rng(7)
    a = aligned(normal(random, (m, k), dtype) + np.ones(1, dtype))
    b, b1, b2 = matrices(random, k + 8, (64, 32, 21), dtype)
    parts = (b[:k], aligned(b1[:k].T).T, b2[8:])
    keywords = {"norm": norm, "norm_weight": normal(random, k, dtype), "norm_offset": 1.0}
    if norm == "layer":
        keywords["norm_bias"] = normal(random, 2 * k, F32)[::-2]
    bias = (None, normal(random, 32), normal(random, 21))
    check_streamed(
        device, a, parts, shape, bias=bias, residual=normal(random, (m, 117)), **keywords
    )


@pytest.mark.parametrize("widths", [(32, 32), (16, 32, 48)])
def test_one_launch_gates_one_b_by_another(device, widths):
    random = np.random.default_rng(8)
    a, b = normal(random, (2, 3, 256)), matrices(random, 256, widths, batch=(2,))
    bias = (None, *(normal(random, n) for n in widths[1:]))
    check_streamed(device, a, b, (4,), bias=bias, activation="swiglu", norm="rms", scale_out=2.0)


@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize(("dtype", "powers"), [(BF16, (125, 70, -70, -128)), (F16, (13, -20))])
def test_huge_and_tiny_rows_are_normalised_as_any_other(device, norm, dtype, powers):
    random = np.random.default_rng(9)
    rows = random.standard_normal((len(powers) + 1, 384)) * np.exp2([[p] for p in (*powers, 0)])
    a, b = aligned(rows.astype(dtype)), matrices(random, 384, (16,), dtype)
    keywords = {"norm": norm, "norm_eps": 0.0, "norm_weight": normal(random, 384, F32) * 100}
    assert np.isfinite(check_streamed(device, a, b, (8, 16), **keywords)).all()
    assert np.isfinite(check_streamed(device, a, b, (1, 16, 128, 4), **keywords)).all()


def test_a_constant_row_is_the_bias_of_a_layer_norm(device):
    random = np.random.default_rng(10)
    a = aligned(np.repeat([[3e38], [3.0], [0.0]], 384, 1).astype(BF16))
    b, bias = matrices(random, 384, (16,)), normal(random, 384)
    config = one_launch(4, norm="layer")
    result = gemm(a, b, norm="layer", norm_bias=bias, config=config, device=device)
    assert gemm_error(result, np.broadcast_to(bias, a.shape), b) <= 1


@pytest.mark.parametrize("gain", [1.0, 2.0**124])
def test_quantised_weights_take_both_in_one_launch(device, gain):
    """With the large gain the sums of the codes overflow, and are computed again."""
    random = np.random.default_rng(11)
    a = normal(random, (2, 256))
    keywords = quantize.int4(normal(random, (256, 64), F32), group_size=128)
    keywords["scale_b"] = (keywords["scale_b"].astype(F32) / gain).astype(F32)
    whole = keywords.pop("b")
    b = (aligned(whole[:, :32].T).T, aligned(whole[:, 32:].T).T)
    keywords |= {"norm": "rms", "norm_weight": normal(random, 256, F32) * F32(gain)}
    assert np.isfinite(check_streamed(device, a, b, (2,), activation="swiglu", **keywords)).all()


@pytest.mark.parametrize("shape", [(2, 16, 128, 8, 1), (2, 32, 128, 2, 2)])
def test_a_constant_b_changes_no_bit(device, shape):
    random = np.random.default_rng(12)
    a, b = normal(random, (2, 768)), matrices(random, 768, (32, 40))
    for keywords in ({"norm": "rms"}, {"residual": normal(random, (2, 72))}):
        usual = check_streamed(device, a, b, shape, **keywords)
        config = one_launch(*shape, parts=2, norm=keywords.get("norm"))
        early = gemm(a, b, out_dtype=F32, constant_b=True, config=config, device=device, **keywords)
        assert early.tobytes() == usual.tobytes()


def weight(n, k):
    return placeholder((k, n), "bf16", True)


@pytest.mark.parametrize("constant", [False, True])
def test_hopper_loads_before_its_wait_only_a_constant_b(constant):
    a = placeholder((1, 2048), "bf16", False)
    plan = explain(gemm, a, weight(2048, 2048), constant_b=constant, arch="sm_90a")
    before, _ = str(plan.kernel).split("wait_for_earlier_kernels")
    assert ("load_once" in before) == constant
    assert " load " not in before


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201", "sm_90a"])
def test_a_decode_step_takes_one_launch_for_a_norm_and_its_products(arch):
    a, gain = placeholder((1, 2048), "bf16", False), placeholder((2048,), "bf16", False)
    for widths, activation in (((2048, 512, 512), None), ((8192, 8192), "swiglu")):
        b = tuple(weight(n, 2048) for n in widths)
        plan = explain(gemm, a, b, norm="rms", norm_weight=gain, activation=activation, arch=arch)
        assert len(plan.kernels) == 1


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
def test_one_launch_adds_to_its_result_in_place(device, codegen):
    if codegen == "direct" and not device.startswith("emu:gfx"):
        pytest.skip("only AMD's targets have the direct path")
    random = np.random.default_rng(13)
    a, b = normal(random, (5, 640)), matrices(random, 640, (16, 24))
    before = normal(random, (5, 40))
    out, config = before.copy(), one_launch(2, 16, 128, 4, parts=2, norm="rms")
    gemm(a, b, norm="rms", residual=out, out=out, config=config, device=device, codegen=codegen)
    assert gemm_error(out, a, b, norm="rms", residual=before) <= 1


@pytest.mark.parametrize("widths", [(2563,), (2320, 2320)])
def test_columns_are_dealt_out_evenly_among_hoppers_units(device, widths):
    if rocke.device(device).arch != "sm_90a":
        pytest.skip("other targets keep whole tiles")
    random = np.random.default_rng(14)
    a, b = normal(random, (2, 1024)), matrices(random, 1024, widths)
    keywords = {"bias": tuple(normal(random, n) for n in widths), "norm": "rms"}
    keywords["activation"] = "swiglu" if len(widths) == 2 else None
    before = normal(random, (2, widths[0]))
    out = before.copy()
    gemm(a, b, residual=out, out=out, constant_b=True, device=device, **keywords)
    assert gemm_error(out, a, b, residual=before, **keywords) <= 1
    plan = explain(gemm, a, b, device=device, **keywords)
    assert "columns" in str(plan.kernel)


@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
@pytest.mark.parametrize(("rows", "depth"), [(1342, 4096), (916, 2048), (300, 1024)])
def test_a_norm_of_many_rows_does_not_change_the_products_kernel(arch, rows, depth):
    a = np.empty((rows, depth), np.float16)
    b = tuple(np.empty((n, depth), np.float16).T for n in (depth, depth // 4, depth // 4))
    plain, normed = (explain(gemm, a, b, arch=arch, norm=each) for each in (None, "rms"))
    assert normed.config == plain.config and len(normed.specs) == len(plain.specs) + 1


def test_matrices_of_which_only_some_have_a_bias_are_never_joined_under_batch_invariance():
    a, w = np.empty((64, 1024), np.float16), np.empty((1024, 1004), np.float16)
    given = {"bias": (w[0], None), "scale_out": np.float32([0.77]), "arch": "gfx942"}
    assert "joined=yes" in explain(gemm, a, (w, w), **given).config
    with rocke.batch_invariant():
        apart = explain(gemm, a, (w, w), **given).config
        assert "joined" not in apart
        with pytest.raises(ValueError, match="only some have a bias"):
            explain(gemm, a, (w, w), **given, config=f"{apart} joined=yes")
