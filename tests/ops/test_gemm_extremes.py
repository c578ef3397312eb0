"""Every candidate of a product at the ends of each format. Only the result has to be in range."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16
from helpers.devices import EMULATED
from helpers.extremes import SEEDS, candidates, each_candidate, limits, near, near_end
from helpers.products import (
    E2M1,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    INT4,
    UINT4,
    check,
    native_fp8,
    one_in_turn,
    seeded,
)
from rocke import quantize
from rocke.ops import contract, gemm, grouped_gemm
from rocke.reference import gemm_error, product_error

F32 = np.float32
M, N, K = 19, 40, 512
# The shape of a table of scales, for a and for b.
TABLES = {
    "tensor": ((1, 1), (1, 1)),
    "row": ((M, 1), (1, N)),
    "block": ((M, K // 128), (K // 128, 1)),
    "group": ((M, K // 64), (K // 64, N)),
    "mx": ((M, K // 32), (K // 32, N)),
}
# The operands' types, where "fp8" is the target's own, and their scales, alpha and scale_out.
KINDS = [
    ("fp8", "fp8", "tensor", "tensor"),
    ("fp8", "fp8", "row", "row", "alpha"),
    ("fp8", "fp8", "block", "block"),
    ("fp8", "fp8", "block", "row", "scale_out"),
    (E5M2, E5M2, "block", "block", "alpha"),
    (np.int8, np.int8, "row", "row", "scale_out"),
    (np.int8, np.int8, "block", "group"),
    (np.int8, INT4, "row", "group"),
    (E4M3, E5M2, "mx", "mx"),
    (E2M1, E2M1, "mx", "mx", "alpha"),
    (E3M2, E4M3, "mx", "mx"),
    (F16, UINT4, None, "group"),
    (F16, INT4, "tensor", "group"),
    (BF16, UINT4, None, "group"),
    (BF16, E2M1, None, "mx"),
    (F16, E2M1, None, "mx", "alpha"),
    (BF16, np.int8, None, "row"),
    (BF16, E4M3, "block", "block"),
    (F16, E5M2, "row", "block"),
    (F16, F16, "row", "row", "alpha"),
]


def kind_name(kind):
    return "-".join(str(w) if w is None or isinstance(w, str) else np.dtype(w).name for w in kind)


def shared_out(random, total, ranges):
    """An exponent from each range, with that sum as nearly as can be. Most are at an end."""
    exponents = np.array([random.choice(each) for each in ranges], float)
    for i in random.permutation(len(ranges)):
        exponents[i] = np.clip(exponents[i] + total - exponents.sum(), *ranges[i])
    return exponents


def draw(random, kind, device):
    """A call whose operands and factors are at their ends, and whose result is within range."""
    types = [native_fp8(device) if isinstance(each, str) else each for each in kind[:2]]
    tables = {f"scale_{'ab'[side]}": kind[2 + side] for side in (0, 1) if kind[2 + side]}
    ranges = [(-127, 127) if each == "mx" else (-140, 127) for each in tables.values()]
    ranges += [(-160, 127) if each == "alpha" else (-127, 140) for each in kind[4:]]
    while True:
        ends = random.choice(["top", "bottom", "both"], 2)
        a, b = (near_end(random, (n, K), types[i], ends[i]) for i, n in enumerate((M, N)))
        size = np.log2(abs(a.astype(float)).max() * abs(b.astype(float)).max())
        exponents = shared_out(random, random.choice([-95, 0, 110]) - size, ranges)
        if -96 < size + exponents.sum() < 111:
            break
    keywords = {"b": b.T}
    # Scales that change along K change the opposite ways, so every block of K counts.
    swing = random.choice([0, 1], K // 32) * (exponents[1 % len(exponents)] - exponents[0])
    swings = kind[2] == kind[3] and kind[2] in ("block", "mx")
    for (name, table), exponent in zip(tables.items(), exponents):
        side = "ab".index(name[-1])
        shape = TABLES[table][side]
        if swings:
            own = swing[: shape[1 - side]]
            exponent = exponent + (own if side == 0 else -own[:, None])
        dtype = E8M0 if table == "mx" else F32
        keywords[name] = near(random, shape, dtype, np.exp2(exponent))
    if "alpha" in kind[4:]:
        keywords["alpha"] = -1.3 * 2 ** exponents[-1]
    if "scale_out" in kind[4:]:
        keywords["scale_out"] = near(random, (M, 1), F32, 2 ** -exponents[-1])
    if types[1] is UINT4:
        keywords["zero_b"] = random.choice([0, 15, 129, 255], TABLES["group"][1]).astype(np.uint8)
    if types[1] in (UINT4, E2M1):
        keywords |= {"b": quantize.pack(b.T, -2), "b_format": types[1]}
    return a, keywords


def check_candidates(a, device, op=gemm, count=3, **keywords):
    allowed = product_error(rocke.device(device).arch, a, keywords["b"])
    how = {"out_dtype": F32, "device": device, "count": count}
    for config, out in each_candidate(op, a, **keywords, **how):
        assert np.isfinite(out).all(), config
        assert gemm_error(out, a, product_error=allowed, **keywords) <= 1, config


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS, ids=kind_name)
def test_every_candidate_is_right_at_the_ends(device, kind, seed):
    one_in_turn(device, KINDS.index(kind) + seed)
    a, keywords = draw(seeded(kind_name(kind), seed), kind, device)
    check_candidates(a, device, **keywords)


@pytest.mark.parametrize(("turn", "kind"), list(enumerate(KINDS[1:12:3])))
def test_the_direct_code_generator_builds_the_slow_paths(turn, kind):
    a, keywords = draw(seeded(turn), kind, EMULATED[turn])
    out = gemm(a, out_dtype=F32, codegen="direct", device=EMULATED[turn], **keywords)
    assert gemm_error(out, a, **keywords) <= 1


def both_routes(a, device, **keywords):
    """The results of the best candidate that widens b beforehand, and of the best that does not."""
    ranked = candidates(gemm, a, device=device, **keywords)
    for config in {"repack" in config: config for config in reversed(ranked)}.values():
        yield gemm(a, out_dtype=F32, config=config, device=device, **keywords)


def test_int4_weights_past_float16s_range(device):
    x = np.full((16, 512), 2.0**-10, F16)
    weights = quantize.int4(np.full((512, 32), 1e5), scale_dtype="f32")
    for out in both_routes(x, device, **weights):
        np.testing.assert_allclose(out, 50000, rtol=1e-6)


@pytest.mark.parametrize("device", ["emu:gfx1151"])
def test_the_largest_microscale_beside_the_least(device):
    a, b = np.zeros((64, 512), E4M3), np.zeros((256, 512), E4M3).T
    a[:, 0], b[0] = 2, 1
    scale_a = np.full((64, 16), 254, np.uint8).view(E8M0)
    scale_b = np.full((16, 256), 0, np.uint8).view(E8M0)
    assert (gemm(a, b, scale_a=scale_a, scale_b=scale_b, device=device) == 2).all()


def test_every_microscale_beside_its_inverse_and_nan(device):
    codes = np.arange(256, dtype=np.uint8)
    a, b = np.full((256, 32), 448, E4M3), np.full((256, 32), 2.0**-9, E4M3).T
    scales = {"scale_a": codes.view(E8M0)[:, None], "scale_b": (254 - codes).view(E8M0)[None]}
    for out in both_routes(a, device, b=b, **scales):
        np.testing.assert_array_equal(out.diagonal(), [28] * 255 + [np.nan])
        assert np.isnan(out[255]).all() and np.isnan(out[:, 255]).all()


@pytest.mark.parametrize("shapes", [((1, 1), (1, 1)), ((8, 1), (1, 16)), ((8, 2), (1, 1))], ids=str)
@pytest.mark.parametrize("scale", [1e35, 1e-35])
def test_a_large_scale_and_a_small_one(device, shapes, scale):
    one_in_turn(device, shapes[0][0] + shapes[0][1] - 2)
    a, b = np.full((8, 256), 448, E4M3), np.full((256, 16), 448, E4M3)
    scale_a, scale_b = np.full(shapes[0], scale, F32), np.full(shapes[1], 1 / scale, F32)
    out = gemm(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=F32, device=device)
    np.testing.assert_allclose(out, 448 * 448 * 256, rtol=1e-6)


def test_numbers_too_small_for_float32(device):
    one_in_turn(device, 2)
    a, b = np.full((3, 8), 1e-10, BF16), np.full((8, 5), 1e-10, BF16)
    check(np.full_like(a, 1e15), np.full_like(b, 1e15), device, scale_a=1e-25, scale_b=1e-25)
    check(a, b, device, bias=F32([1e-20]), scale_out=1e-45)
    check(a, b, device, bias=F32([1e-20]), scale_out=F32([1e-44]))
    out = contract("mk,kn->mn", a, b, beta=1e-50, out=np.full((3, 5), 1e38, F32), device=device)
    np.testing.assert_allclose(out, 1e-12, rtol=1e-6)


@pytest.mark.parametrize("split_k", [1, 2])
def test_a_rescued_element_goes_through_the_whole_epilogue(device, split_k):
    """A few columns overflow in each half of a gated batch, which is written over its residual."""
    random = seeded()
    x = near(random, (2, 21, 256), F16, 2.0**-10)
    sizes = np.where(random.random((2, 1, 70)) < 0.2, 1e5, 1)
    weights = quantize.int4(random.standard_normal((2, 256, 70)) * sizes, 64, "f32")
    out = random.standard_normal((2, 21, 35), F32)
    keywords = weights | {"activation": "swiglu", "bias": F32(random.standard_normal(70))}
    ranked = candidates(gemm, x, split_k=split_k, device=device, **keywords)
    config, before = next(each for each in ranked if "repack" in each), out.copy()
    gemm(x, residual=out, out=out, split_k=split_k, config=config, device=device, **keywords)
    assert gemm_error(out, x, residual=before, **keywords) <= 1
    unrescued = gemm(x, out_dtype=F32, config=f"{config} rescue=no", device=device, **keywords)
    assert not np.isfinite(unrescued).all()


def test_each_group_is_rescued_from_its_own_matrix(device):
    random, dtype = seeded(), native_fp8(device)
    a, b = near_end(random, (45, 256), dtype, "top"), near_end(random, (3, 24, 256), dtype, "top")
    scales = {
        "scale_a": near(random, (45, 2), F32, 1e36),
        "scale_b": near(random, (3, 1, 24), F32, 1e-36),
    }
    sizes = np.int32([7, 0, 30])
    check_candidates(a, device, grouped_gemm, 1, b=b.swapaxes(1, 2), group_sizes=sizes, **scales)


def test_a_sum_that_is_dealt_out_in_runs_is_rescued(device):
    one_in_turn(device, 0)
    a, keywords = draw(seeded(), ("fp8", "fp8", "block", "row"), device)
    a, keywords["b"] = (near_end(seeded(), x.shape, x.dtype, "top") for x in (a, keywords["b"]))
    keywords["scale_a"] = np.full_like(keywords["scale_a"], limits(F32)[1] / 8)
    keywords["scale_b"] = np.full_like(keywords["scale_b"], 2.0**-120)
    config = candidates(gemm, a, split_k=1, device=device, **keywords)[0]
    check(a, device=device, config=f"{config} stream_k=yes", **keywords)


@pytest.mark.parametrize(
    "keywords",
    [{"scale_a": 1.0}, {"scale_b": 1}, {"scale_a": 2.0, "scale_b": 0.5}, {"scale_out": 1.0}]
    + [{"alpha": 1.0}, {"alpha": 0.0}, {"scale_a": F32(1)}],
    ids=str,
)
def test_a_scale_of_any_value_makes_an_int8_product_real(keywords):
    a, how = np.ones((2, 16), np.int8), {"device": "emu:gfx942"}
    assert gemm(a, a.T, **how).dtype == np.int32
    assert gemm(a, a.T, **keywords, **how).dtype == F32
    assert grouped_gemm(a, a.T[None], np.int32([2]), **keywords, **how).dtype == F32
    if "alpha" in keywords:
        assert contract("mk,nk->mn", a, a, **how).dtype == np.int32
        assert contract("mk,nk->mn", a, a, **keywords, **how).dtype == F32
