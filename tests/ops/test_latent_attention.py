"""Paged attention whose values are the first columns of its keys, as in MLA."""

import ml_dtypes
import numpy as np
import pytest

from helpers.arrays import BF16, F16, HALVES, normal
from helpers.attention import laid_out, pick, random_options, seeded, starts
from helpers.caches import check_paged, flattened, random_cache
from helpers.extremes import candidates
from rocke import batch_invariant, ops

ARCHES = ("gfx90a", "gfx942", "gfx950", "gfx1151", "gfx1201", "sm_90a")


def latent_cache(random, queries, keys, dims, dtype, page_size=16, kv_heads=1):
    cache, table = random_cache(random, keys, page_size, kv_heads, dims[:1], dtype)
    return cache, cache[..., : dims[1]], table, starts(queries), np.int32(keys)


def latent_configs(device, q, cache, **options):
    listed = candidates(ops.paged_attention, q, *cache, device=device, **options)
    assert all("latent=yes" in config for config in listed)
    return listed


@pytest.mark.parametrize(("heads", "tokens"), [(16, 1), (128, 1), (16, 3)])
def test_deepseeks_decode_matches_float64(device, heads, tokens):
    random = seeded("decode", device, heads, tokens)
    keys = [pick(random, 270, 333), 3, 64] if device.startswith("emu") else [9000, 3, 64, 700]
    queries = [tokens] * len(keys)
    cache = latent_cache(random, queries, keys, (576, 512), BF16, pick(random, 1, 16, 64))
    q = normal(random, (sum(queries), heads, 576), BF16)
    check_paged(device, q, cache, latent_configs(device, q, cache)[0], scale=0.1)


@pytest.mark.parametrize(
    ("dims", "stored"),
    [
        ((288, 256), None),
        ((256, 256), None),
        ((201, 137), None),
        ((320, 256), "float8_e4m3fn"),
        ((576, 512), "float8_e5m2"),
    ],
)
def test_mixed_batches_match_float64(device, dims, stored):
    for round_ in range(1 if device.startswith("emu") else 3):
        random = seeded("mixed", device, dims, round_)
        dtype, kv_heads = pick(random, *HALVES), pick(random, 1, 1, 2)
        heads = kv_heads * pick(random, 1, 5, 20)
        queries, keys = [1, 0, pick(random, 2, 7), 1, 2], [pick(random, 130, 290), 9, 40, 0, 1]
        cache_type = np.dtype(getattr(ml_dtypes, stored)) if stored else dtype
        page_size = pick(random, 1, 5, 256)
        k, _, *rest = latent_cache(random, queries, keys, dims, cache_type, page_size, kv_heads)
        k = laid_out(random, k, dims[0] % 8 == 0)
        cache = k, k[..., : dims[1]], *rest
        options = random_options(random, len(keys), heads, max(queries), max(keys))
        options.pop("bias", None)
        if stored:
            options |= {"k_scale": pick(random, 0.5, np.float32([0.4])), "v_scale": 3}
        q = normal(random, (sum(queries), heads, dims[0]), dtype)
        configs = latent_configs(device, q, cache, **options)
        for config in [pick(random, *configs)] if device.startswith("emu") else configs:
            check_paged(device, q, cache, config, **options)


@pytest.mark.parametrize("stored", [F16, np.dtype(ml_dtypes.float8_e4m3fn)], ids=str)
def test_every_tile_rescales_its_sums_and_hides_missing_pages(device, stored):
    random = seeded("rising")
    cache = k, _, table, _, _ = latent_cache(random, [1, 1], [150, 70], (160, 160), stored, 7)
    q = normal(random, (2, 70, 160), F16)
    # Late keys outweigh the earlier ones for some rows, and some pages are not in the cache.
    k[table[0, 12], 3, 0], k[table[0, 20], 1, 0] = q[0, 66], q[0, 5] * 2
    table[0, 9], table[1, 0] = -1, len(k)
    for config in latent_configs(device, q, cache):
        check_paged(device, q, cache, f"{config} balance=shares splits=2")


@pytest.mark.parametrize("stored", [BF16, np.dtype(ml_dtypes.float8_e4m3fn)], ids=str)
def test_one_workgroup_takes_many_short_jobs_in_a_row(device, stored):
    random = seeded("in a row")
    keys = random.integers(0, 100 if device.startswith("emu") else 400, 12)
    cache = latent_cache(random, [1] * len(keys), keys, (192, 192), stored, 1)
    q = normal(random, (len(keys), 6, 192), BF16)
    for config in latent_configs(device, q, cache)[: 1 if device.startswith("emu") else None]:
        for splits in (1, 3):
            check_paged(device, q, cache, f"{config} splits={splits}")


def test_an_extreme_scale_of_an_8_bit_cache_does_not_overflow_the_scores(device):
    random = seeded("extreme")
    cache = latent_cache(random, [1], [40], (256, 256), np.dtype(ml_dtypes.float8_e4m3fn))
    q = (normal(random, (1, 20, 256), np.float32) * 2.0**124).astype(BF16)
    for config in latent_configs(device, q, cache)[:2]:
        check_paged(device, q, cache, config, k_scale=2.0**-124)


def test_queries_of_any_size_keep_their_precision_over_an_8_bit_cache(device):
    random = seeded("sizes")
    cache = latent_cache(random, [1], [40], (576, 512), np.dtype(ml_dtypes.float8_e4m3fn))
    q = normal(random, (1, 16, 576), np.float32) * 2.0 ** random.integers(-30, 1, (1, 16, 576))
    q[0, 3], q[0, 4, :192] = 0, 0
    for size in (2.0**-100, 2.0**60):
        check_paged(device, (q * size).astype(BF16), cache, scale=0.3 / size)


def test_flat_tables_and_sparse_keys_go_through_the_latent_kernel(device):
    random = seeded("sparse")
    k, v, table, *lengths = latent_cache(random, [1, 2], [90, 50], (288, 256), BF16, 4)
    q = normal(random, (3, 24, 288), BF16)
    pages, page_starts = flattened(table)
    indices = np.int32([random.permutation(48)[:40] for _ in q])
    indices[:, 3::7] = -1
    for cache, options in [
        ((k, v, pages, *lengths), {"kv_indptr": page_starts}),
        ((k, v, table, *lengths), {"indices": indices}),
    ]:
        check_paged(device, q, cache, latent_configs(device, q, cache, **options)[0], **options)


def test_8_bit_queries_go_through_the_latent_kernel(device):
    random, fp8 = seeded("narrow queries"), np.dtype(ml_dtypes.float8_e4m3fn)
    cache = latent_cache(random, [1, 1], [70, 9], (320, 256), fp8)
    q = normal(random, (2, 40, 320), fp8)
    options = {"q_scale": random.uniform(0.5, 2, (2, 40)).astype(np.float32), "k_scale": 0.7}
    for config in latent_configs(device, q, cache, **options)[:2]:
        check_paged(device, q, cache, config, half=BF16, **options)


def test_a_bias_takes_the_general_kernel(device):
    random = seeded("general")
    cache = latent_cache(random, [1], [30], (160, 160), F16)
    q = normal(random, (1, 4, 160), F16)
    check_paged(device, q, cache, bias=random.random(30) < 0.7)


@pytest.mark.parametrize("stored", [None, "float8_e4m3fn"])
@pytest.mark.parametrize("heads", [16, 128])
def test_a_query_has_the_same_bits_in_any_batch(device, stored, heads):
    emulated = device.startswith("emu")
    random = seeded("invariant", device, stored, heads)
    dims = (160, 136) if emulated else (576, 512)
    many = heads > 16
    heads = (20 if many else 3) if emulated else heads
    dtype, tokens = pick(random, *HALVES), 4 if emulated else 9
    # The queries lie on both sides of a segment's end.
    length = (1024 if emulated else 2048) + 2
    others = [40] if emulated else list(random.integers(1, 3000, 20))
    cache_type = np.dtype(getattr(ml_dtypes, stored)) if stored else dtype
    k, v, table, _, _ = latent_cache(random, [], [length, max(others)], dims, cache_type)
    q = normal(random, (tokens + len(others), heads, dims[0]), dtype)
    options = {"scale": 0.3}
    if bool(stored) != many:
        options |= {"sinks": normal(random, (heads,), np.float32) + 9, "window": (1500, 0)}

    def run(first, end, rest=0, width=0, config=None):
        """Queries [first, end) of the first sequence, and a decode of `rest` others."""
        rows = np.pad(table[[0] + [1] * rest], ((0, 0), (0, width)), constant_values=-1)
        lengths = np.int32([length - tokens + end, *others[:rest]])
        paging = rows, starts([end - first] + [1] * rest), lengths
        given = np.concatenate([q[first:end], q[tokens : tokens + rest]])
        out, lse = ops.paged_attention(
            given, k, v, *paging, return_lse=True, config=config, device=device, **options
        )
        return out[: end - first].view(np.uint16), lse.T[: end - first].view(np.uint32)

    with batch_invariant():
        prefill = k, v, table[:1], starts([tokens]), np.int32([length])
        configs = latent_configs(device, q[:tokens], prefill, **options)
        if not many:
            check_paged(device, q[:tokens], prefill, **options)
        whole = run(0, tokens)
        # With two splits, a tile is never cut into its segments.
        listed = [f"{each} balance=list persistent=yes splits=2" for each in configs]
        cuts = [(tokens - 1, tokens), (0, 1, len(others), 20000), (1, tokens - 1, 1)]
        cuts += [(0, tokens, 0, 0, each) for each in listed]
        for first, end, *rest in cuts:
            for got, wanted in zip(run(first, end, *rest), whole):
                np.testing.assert_array_equal(got, wanted[first:end], str((first, end, rest)))


@pytest.mark.parametrize(
    "config",
    [
        "tile=16x16 balance=list",
        "latent=yes pack=yes tile=16x32 waves=4 stages=1 balance=shares splits=4",
        "latent=yes pack=yes tile=16x32 waves=4 stages=1 splits=1",
        "latent=yes pack=yes tile=16x16 waves=4 stages=1 splits=2",
    ],
)
def test_another_order_of_sums_is_refused_under_batch_invariance(config):
    cache = latent_cache(seeded("order"), [1], [1100], (576, 512), BF16)
    q = np.zeros((1, 16, 576), BF16)
    with batch_invariant(), pytest.raises(ValueError, match="not batch-invariant"):
        ops.paged_attention(q, *cache, config=config, device="emu:gfx942")


def test_values_that_are_other_columns_are_not_taken_for_the_first(device):
    random = seeded("other")
    k, _, *rest = latent_cache(random, [1], [20], (224, 160), F16)
    q = normal(random, (1, 4, 224), F16)
    latent = latent_configs(device, q, (k, k[..., :160], *rest))[0]
    check_paged(device, q, (k, k[..., :160], *rest))
    # The same shape and strides, and the same low bits of the address.
    check_paged(device, q, (k, k[..., 64:], *rest))
    with pytest.raises(ValueError, match="first columns of k_cache"):
        ops.paged_attention(q, k, k[..., 64:], *rest, config=latent, device=device)


@pytest.mark.parametrize("arch", ARCHES)
def test_the_latent_kernel_is_the_default_for_any_heads(arch):
    cache = np.zeros((64, 16, 1, 576), BF16)
    paging = np.zeros((4, 16), np.int32), starts([1] * 4), np.zeros(4, np.int32)
    for heads in (1, 16, 40, 128):
        q = np.zeros((4, heads, 576), BF16)
        plan = ops.explain(ops.paged_attention, q, cache, cache[..., :512], *paging, arch=arch)
        assert plan.specs[0][0] == "attention_latent"


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("stored", [BF16, np.dtype(ml_dtypes.float8_e4m3fn)], ids=str)
def test_all_batches_take_the_same_steps_under_batch_invariance(arch, stored):
    cache = np.zeros((64, 16, 1, 576), stored)
    for heads in (16, 40, 128):
        orders = set()
        for queries, pages in [([1], 16), ([1], 500), ([1] * 200, 500), ([300, 1], 100)]:
            q = np.zeros((sum(queries), heads, 576), BF16)
            table = np.zeros((len(queries), pages), np.int32)
            paging = cache, cache[..., :512], table, starts(queries), table[:, 0]
            with batch_invariant():
                plan = ops.explain(ops.paged_attention, q, *paging, arch=arch)
            settings = dict(each.split("=") for each in plan.config.split())
            assert settings["latent"] == "yes"
            orders.add((settings["tile"].split("x")[1], settings.get("atom"), settings.get("raw")))
        assert len(orders) == 1


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ("speculate=yes", {}, "lacks some of these settings"),
        ("tile=24x32", {}, "16, 32, 64 or 128 rows"),
        ("waves=3", {}, "must be 4 or 8"),
        ("tile=16x64 stages=2", {}, "bytes of LDS"),
        ("", {"bias": np.ones(16, bool)}, "takes no bias"),
    ],
)
def test_what_the_latent_kernel_cannot_do_is_named(settings, options, message):
    cache = latent_cache(seeded("refused"), [1], [9], (576, 512), BF16)
    q, config = np.zeros((1, 16, 576), BF16), "latent=yes pack=yes tile=16x16 waves=4"
    with pytest.raises(ValueError, match=message):
        ops.paged_attention(
            q, *cache, config=f"{config} {settings}", device="emu:gfx942", **options
        )
