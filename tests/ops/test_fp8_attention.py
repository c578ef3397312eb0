"""Attention on 8-bit queries, keys and values, and their scales."""

import ml_dtypes
import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, normal
from helpers.attention import laid_out, pick, seeded, some_configs, starts
from helpers.caches import check_paged, flattened, random_cache
from rocke import ops, reference

E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)


def native(device):
    return np.dtype(ml_dtypes.float8_e4m3fnuz) if "gfx942" in device else E4M3


def mixed_batch(random, stored, dims=(128, 128)):
    queries, keys = [1, 0, 20, 2], [150, 9, 40, 2]
    *caches, table = random_cache(random, keys, pick(random, 5, 16), 2, dims, stored)
    return *caches, table, starts(queries), np.int32(keys)


@pytest.mark.parametrize(("half", "size"), [(F16, 1e-5), (BF16, 1e-20)])
@pytest.mark.parametrize("queries", [1, 20])
def test_scales_by_token_apply_and_those_of_unseen_slots_may_be_nan(device, half, size, queries):
    random = seeded("token scales", size, queries)
    *caches, table = random_cache(random, [150, 23], 5, 2, (64, 64), E4M3)
    unseen = np.isnan(caches[0][..., 0].astype(np.float32))
    k_scales, v_scales = np.where(unseen, np.nan, 2 ** random.uniform(-3, 1, (2, *unseen.shape)))
    options = {
        "k_token_scale": k_scales[..., :1].astype(half),
        "v_token_scale": (v_scales * size).astype(np.float32),
        "k_scale": 0.7,
    }
    q = normal(random, (queries + 1, 6, 64), half)
    check_paged(device, q, (*caches, table, starts([queries, 1]), np.int32([150, 23])), **options)


@pytest.mark.parametrize("dims", [(128, 128), (72, 40)])
def test_8_bit_queries_over_a_cache_match_float64(device, dims):
    random = seeded("fp8 q", device, dims)
    cache = mixed_batch(random, native(device), dims)
    q = normal(random, (23, 4, dims[0]), native(device))
    options = {"q_scale": random.random((23, 4), np.float32) + 0.5, "k_scale": 0.6, "v_scale": 2}
    half = pick(random, F16, BF16)
    for config in some_configs(ops.paged_attention, q, *cache, device=device, **options):
        check_paged(device, q, cache, config, half, **options)


@pytest.mark.parametrize("stored", [E5M2, F16])
def test_8_bit_queries_take_a_cache_of_another_type(device, stored):
    random = seeded("other", stored)
    cache, q = mixed_batch(random, stored, (32, 32)), normal(random, (23, 2, 32), E4M3)
    check_paged(device, q, cache, half=F16, q_scale=-0.5, softcap=3.0)


def test_queries_are_quantised_only_if_asked(device):
    random = seeded("quantize")
    cache, q = mixed_batch(random, native(device), (64, 64)), normal(random, (23, 2, 64), F16)
    check_paged(device, q, cache)
    rounded = check_paged(device, q, cache, quantize_q=True)
    assert reference.paged_attention_error(rounded, q, *cache) > 1


@pytest.mark.parametrize(
    ("heads", "queries", "narrow_q", "aligned"),
    [(2, 70, True, True), (2, 33, True, False), (4, 130, True, True), (1, 70, False, True)],
)
def test_dense_attention_takes_8_bit_tensors(device, heads, queries, narrow_q, aligned):
    random = seeded("dense", device, queries)
    stored, dim = native(device), 128 if aligned else 48
    q = laid_out(
        random, normal(random, (1, queries, heads, dim), stored if narrow_q else BF16), aligned
    )
    k, v = (laid_out(random, normal(random, (1, 140, 1, dim), stored), aligned) for _ in "kv")
    options = {"causal": True, "q_scale": np.float32([0.8]) if heads == 2 else 0.8, "v_scale": 3}
    for config in some_configs(ops.attention, q, k, v, device=device, **options)[:2]:
        out = nans(q.shape, BF16)
        ops.attention(q, k, v, out=out, config=config, device=device, **options)
        assert reference.attention_error(out, q, k, v, **options) <= 1, config


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201", "sm_90a"])
@pytest.mark.parametrize("op", ["attention", "paged_attention"])
@pytest.mark.parametrize("queries", [1, 1024])
def test_8_bit_queries_and_keys_are_multiplied_as_they_are(arch, op, queries):
    dtype = "fp8e4m3fnuz" if arch == "gfx942" else "fp8e4m3"
    problem = rocke.catalogue.problem(op, seqlen=1024, seqlen_q=queries, dtype=dtype)
    text = "\n".join(map(str, problem.plan(arch).kernels))
    assert any(word in text for word in ("_fp8 ", "_fp8(", "wgmma_fp8", "mfma_scale"))


@pytest.mark.parametrize("narrow_q", [False, True])
def test_scales_by_token_are_batch_invariant(device, narrow_q):
    random = seeded("invariant", narrow_q)
    keys = 700  # past the first segment
    *caches, table = random_cache(random, [keys], 16, 1, (32, 32), native(device))
    scales = (2 ** random.uniform(-12, 2, (2, *caches[0].shape[:3]))).astype(np.float32)
    options = dict(zip(("k_token_scale", "v_token_scale"), scales), half=F16)
    q = normal(random, (20, 2, 32), native(device) if narrow_q else F16)

    def last(count):
        cache = *caches, table, starts([count]), np.int32([keys])
        return check_paged(device, q[-count:], cache, **options)[-1]

    with rocke.batch_invariant():
        assert last(1).tobytes() == last(20).tobytes()


@pytest.mark.parametrize("round_", range(3))
def test_random_mixes_of_types_scales_and_tables_match_float64(device, round_):
    random = seeded("mixes", device, round_)
    dims = pick(random, (64, 64), (96, 96), (192, 128), (256, 256), (36, 20), (576, 512))
    half, stored = pick(random, F16, BF16), pick(random, native(device), native(device), E5M2)
    queries, keys = pick(random, [1, 1, 1], [2, 19, 0]), [130, 33, 1]
    k, v, table = random_cache(random, keys, pick(random, 1, 7, 64), 1, dims, stored)
    v = v if dims[0] < 576 else k[..., :512]
    q = normal(random, (sum(queries), pick(random, 1, 5, 16), dims[0]), pick(random, half, stored))
    scales = random.random((2, *k.shape[:3]), np.float32) + 0.5
    choices = {
        "k_token_scale": scales[0],
        "v_token_scale": scales[1],
        "indices": random.integers(-1, 130, (len(q), 40)),
        "window": (50, 0),
        "softcap": 5.0,
        "sinks": normal(random, q.shape[1:2], np.float32),
        "k_scale": np.float32([0.8]),
    } | ({"quantize_q": True} if q.dtype == half else {"q_scale": np.float32([1.2])})
    options = {name: value for name, value in choices.items() if random.random() < 0.45}
    if random.random() < 0.5:
        table, options["kv_indptr"] = flattened(table)
    check_paged(device, q, (k, v, table, starts(queries), np.int32(keys)), half=half, **options)


def test_no_keys_give_zeros(device):
    q, k = np.ones((1, 600, 1, 32), native(device)), np.ones((1, 0, 1, 32), native(device))
    assert not ops.attention(q, k, k, device=device).any()
    cache, rest = k.swapaxes(0, 1), (np.int32([[0]]), starts([2]), np.int32([2]))
    options = {"indices": np.zeros((2, 3), np.int32), "k_token_scale": np.ones((0, 1, 1), F16)}
    assert not ops.paged_attention(q[0, :2], cache, cache, *rest, **options, device=device).any()


@pytest.mark.parametrize(("arch", "batch"), [("gfx942", 32), ("gfx1151", 2)])
def test_decoding_from_8_bits_is_modelled_at_one_and_a_half_times_the_speed(arch, batch):
    table = np.arange(batch * 256, dtype=np.int32).reshape(batch, -1)
    rest = table, starts([1] * batch), np.full(batch, 4096, np.int32)

    def seconds(stored):
        q, caches = np.zeros((batch, 32, 128), BF16), np.zeros((2, table.size, 16, 8, 128), stored)
        launches = rocke.profile(
            lambda: ops.paged_attention(q, *caches, *rest, device=f"emu:{arch}"), partial=True
        )
        return sum(each.seconds for each in launches)

    assert seconds(BF16) > 1.5 * seconds(native(arch))
