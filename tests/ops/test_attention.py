"""The forward pass."""

import re

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, sparse, strided
from helpers.attention import checked_forward, column, pick, ramp, random_problem, seeded
from helpers.extremes import candidates
from rocke import ops, reference


@pytest.mark.parametrize(
    "dims", [(32, 32), (64, 64), (40, 24), (13, 7), (128, 128), (192, 128), (256, 256)]
)
def test_random_features_match_float64(device, dims):
    for round_ in range(1 if device.startswith("emu") else 6):
        random = seeded("forward", device, dims, round_)
        q, k, v, options = random_problem(random, dims)
        config = pick(random, None, *candidates(ops.attention, q, k, v, device=device, **options))
        out, _ = checked_forward(device, q, k, v, config, **options)
        assert only_wrote_inside(out)


def test_each_schedule_matches_float64(device):
    random = seeded("schedules")
    q, k, v = (normal(random, (1, n, h, 64), BF16) for n, h in ((290, 2), (400, 1), (400, 1)))
    k[0, 200::50] *= 8  # so that maxima rise far, and late
    listed = candidates(ops.attention, q, k, v, causal=True, device=device)
    for config in {re.sub(r" (pack|splits)=\w+", "", each) for each in listed}:
        checked_forward(device, q, k, v, config, causal=True)


@pytest.mark.parametrize("dims", [(40, 40), (72, 96), (160, 144)])
def test_wgmma_multiplies_only_as_much_of_a_panel_as_the_head_fills(device, dims):
    if not device.startswith("cuda"):
        pytest.skip("only Hopper has wgmma")
    random = seeded("panels", dims)
    q, k = (normal(random, (2, n, 2, dims[0]), BF16) for n in (450, 500))
    v = normal(random, (2, 500, 2, dims[1]), BF16)
    for config in candidates(ops.attention, q, k, v, device=device)[::3]:
        out, _ = checked_forward(device, q, k, v, config, window=(300, 20))
        assert only_wrote_inside(out)


@pytest.mark.parametrize(("heads", "tiles"), [(11, 3), (3, 2), (150, 5), (97, 4), (300, 1)])
def test_each_tile_of_each_head_is_some_workgroups_job(device, heads, tiles):
    """The counts leave a short last band, and on Hopper rounds that are folded and unfolded."""
    hopper = device.startswith("cuda")
    if heads > 20 and not hopper:
        pytest.skip("only Hopper has persistent workgroups")
    length = 64 * tiles - 5
    q, k, v = (np.broadcast_to(x, (1, length, heads, 32)).copy() for x in ramp(length, length))
    persistent = "atom=64 schedule=specialized copy=tma persistent=yes" if hopper else ""
    for band in (1, 4):
        out, config = nans(q.shape, F16), f"tile=64x32 band={band} {persistent}"
        ops.attention(q, k, v, out=out, causal=True, config=config, device=device)
        assert column(out) == np.repeat(np.arange(length) / 2 + 1, heads).tolist()


def test_causal_is_aligned_to_the_last_key(device):
    assert column(ops.attention(*ramp(2, 5), causal=True, device=device)) == [2.5, 3]
    assert column(ops.attention(*ramp(5, 2), causal=True, device=device)) == [0, 0, 0, 1, 1.5]


def test_a_window_may_hide_whole_tiles(device):
    out = ops.attention(*ramp(3, 300), window=(2, 0), device=device)
    assert column(out) == [297, 298, 299]


def test_a_row_that_sees_nothing_is_zero(device):
    mask = np.array([[True] * 4, [False] * 4])
    for bias in (mask, np.where(mask, 0, -np.inf).astype(np.float32)):
        out, lse = ops.attention(*ramp(2, 4), bias=bias, return_lse=True, device=device)
        assert column(out) == [2.5, 0]
        assert lse.ravel().tolist() == [pytest.approx(np.log(4)), -np.inf]
    lowest = np.where(mask, 0, np.finfo(np.float32).min).astype(np.float32)
    assert column(ops.attention(*ramp(2, 4), bias=lowest, device=device)) == [2.5, 2.5]


def test_empty_tensors(device):
    assert column(ops.attention(*ramp(2, 0), device=device)) == [0, 0]
    q, k, v = (x[:0] for x in ramp(2, 3))
    assert ops.attention(q, k, v, device=device).shape == (0, 2, 1, 32)
    assert not ops.explain(ops.attention, q, k, v, device=device).kernels


def test_each_tensor_has_its_own_strides(device):
    v = (
        np.add.outer([0, 10], np.arange(4))
        .astype(F16)[None, ..., None]
        .repeat(32, 3)
        .swapaxes(1, 2)
    )
    q, k = np.zeros((1, 1, 2, 32), F16), np.ones((1, 4, 2, 32), F16)
    assert column(ops.attention(q, k, v, device=device)) == [1.5, 11.5]


@pytest.mark.parametrize("size", [300, 60000])
def test_scores_may_pass_the_range_of_float16(device, size):
    q, k, v = ramp(2, 70)
    q[...], k[...] = size, size
    k[0, [3, 68]] = size * 1.05
    assert column(ops.attention(q, k, v, device=device)) == [36.5, 36.5]


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("config", ["tile=64x32", "tile=64x32 speculate=yes"])
def test_maxima_may_creep_up_or_leap_from_step_to_step(device, config, dtype):
    q, k, v = (x.astype(dtype) for x in ramp(40, 400))
    q[0, :, 0, 0] = np.geomspace(1e-2, 1e4, 40) * (-1) ** np.arange(40)
    k[0, :, 0, 0] = np.arange(400)
    checked_forward(device, q[:, :16], k, v, config)
    checked_forward(device, q, k, v, config)


@pytest.mark.parametrize("config", [None, "tile=64x32 speculate=yes"])
def test_a_nan_that_a_row_sees_reaches_that_row_alone(device, config):
    q, k, v = ramp(2, 200)
    k[0, 199] = np.nan
    out = ops.attention(q, k, v, causal=True, config=config, device=device)
    assert column(out[:, :1]) == [100]
    assert np.isnan(out[:, 1]).all()


def test_rows_may_be_gigabytes_apart():
    q, k, v = ramp(1, 3)
    far = sparse(v, (0, 2**30 + 64, 0, 1))
    assert column(ops.attention(q, k, far, device="emu:gfx942")) == [2]


def test_one_sequence_never_reads_another(device):
    q, k, v = (x[0] for x in ramp(2, 8))
    k[3:], v[3:] = np.nan, np.nan
    out = ops.attention(
        q, k, v, cu_seqlens_q=np.int32([0, 1, 2]), cu_seqlens_k=np.int32([0, 3, 8]), device=device
    )
    assert column(out[:1]) == [2]
    assert np.isnan(out[1]).all()


def test_bad_lengths_stay_inside_the_tensors(device):
    q, k, v = (x[0] for x in ramp(40, 40))
    for bad in ([0, 2**31 - 1, 5], [-9, 30, -(2**31)], [50, 20, 60]):
        out = strided(np.zeros_like(q))
        ops.attention(
            q,
            k,
            v,
            cu_seqlens_q=np.int32(bad),
            cu_seqlens_k=np.int32(bad[::-1]),
            out=out,
            device=device,
        )
        assert np.isfinite(out).all()
        assert only_wrote_inside(out)


@pytest.mark.parametrize(
    ("of_queries", "of_keys", "answers"),
    [
        ([0, 4], [0, 6], [2, 2.5, 2.5, 2.5]),
        ([0, 6], [0, 4], [0, 0, 1, 1.5]),
        ([-3, 4], [-1, 5], [1.5, 2, 2.5, 2.5]),
    ],
)
def test_a_sequence_that_reaches_outside_the_tensors_keeps_its_positions(
    device, of_queries, of_keys, answers
):
    q, k, v = (x[0] for x in ramp(4, 4))
    options = {"cu_seqlens_q": np.int64(of_queries), "cu_seqlens_k": np.int32(of_keys)}
    assert column(ops.attention(q, k, v, causal=True, device=device, **options)) == answers
    bias = normal(seeded("outside"), (7, 6), F16)
    checked_forward(device, q, k, v, bias=bias, alibi_slopes=np.float32([0.5]), **options)


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_a_row_is_nan_where_a_ragged_batchs_bias_is_too_short(device, dtype):
    q, k, v = (x[0] for x in ramp(4, 4))
    options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), np.int32([0, 4]))
    for shape, causal, covered in (
        ((2, 2), False, []),
        ((2, 2), True, [0, 0.5]),
        ((2, 4), False, [0, 1.5]),
        ((4, 3), True, [0, 0.5, 1]),
        ((1, 3), True, [0, 0.5, 1]),
        ((3, 1), False, [1.5] * 3),
    ):
        shown = np.tri(*shape, dtype=bool) | (np.arange(shape[0]) > 0)[:, None] | (shape[0] == 1)
        bias = shown if dtype is bool else np.where(shown, 0, -np.inf).astype(dtype)
        out, _ = checked_forward(device, q, k, v - 1, bias=bias, causal=causal, **options)
        assert out[: len(covered), 0, 0].tolist() == covered
        assert np.isnan(out[len(covered) :]).all()
    with pytest.raises(ValueError, match="must cover the queries and keys"):
        ops.attention(q, k, v, bias=np.zeros((4, 0), dtype), device=device, **options)


@pytest.mark.parametrize("splits", [1, 3])
def test_splits_keep_their_counts_of_keys_beside_large_logits(device, splits):
    q, k, v = ramp(2, 150)
    config = f"tile=64x32 splits={splits}"
    for low in (-1e9, np.finfo(np.float32).min):
        out = ops.attention(q, k, v, bias=np.float32([low]), config=config, device=device)
        assert column(out) == [75.5] * 2
    q[...], k[...] = 1e4, 1e4
    assert column(ops.attention(q, k, v, config=config, device=device)) == [75.5] * 2


def test_float16_keeps_weights_far_below_its_smallest_number(device):
    q, k, v = ramp(1, 300)
    q[..., 0], k[0, 1:, 0, 0], v[0, 0], v[0, 1:] = 1, -17, 0, 60000
    out = ops.attention(q, k, v, scale=1, device=device)
    assert column(out) == [pytest.approx(299 * 60000 * np.exp(-18), rel=2e-3)]


def test_a_block_mask_skips_the_work():
    q, k, v = ramp(16, 2048)
    mask = np.arange(16) == 5

    def cycles(mask):
        run = rocke.profile(lambda: ops.attention(q, k, v, block_mask=mask, device="emu:gfx942"))
        return run[-1].cycles

    assert cycles(mask) < cycles(~mask) / 4
    k[0, :640], v[0, 768:] = np.nan, np.nan
    assert column(ops.attention(q, k, v, block_mask=mask, device="emu:gfx942")) == [704.5] * 16


def test_any_number_of_heads_and_memory_linear_in_the_length():
    q = np.broadcast_to(np.zeros(64, F16), (2, 64, 70000, 64))
    assert ops.explain(ops.attention, q, q, q, arch="gfx942").kernels
    long = np.broadcast_to(np.zeros(64, F16), (1, 2**20, 8, 64))
    assert ops.explain(ops.attention, long, long, long, arch="gfx942").workspace_bytes == 0


def test_a_batch_may_pass_the_limit_of_a_grid_axis(device):
    if device.startswith("emu"):
        pytest.skip("70000 workgroups take too long to emulate")
    v = normal(seeded("batch"), (70000, 1, 1, 64), F16)
    assert (ops.attention(v, v, v, device=device) == v).all()


def test_the_bound_tells_a_mask_that_is_off_by_one():
    random = seeded("bound")
    q, k, v = (normal(random, (1, 90, 2, 64), BF16) for _ in "qkv")
    for left, passes in ((60, True), (61, False)):
        out = reference.attention(q, k, v, window=(left, 0))[0].astype(BF16)
        assert (reference.attention_error(out, q, k, v, window=(60, 0)) <= 1) == passes


_X = np.zeros((2, 5, 4, 32), F16)
_STARTS = np.int32([0, 5])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": _X.astype(np.float64)}, "q must be float16 or bfloat16"),
        ({"v": _X.astype(BF16)}, "v must be float16 like the other inputs"),
        ({"q": _X[0]}, r"must be \[batch, seq, heads, dim\]"),
        ({"k": _X[..., :16]}, "head sizes must be the same"),
        ({"v": _X[:, :3]}, "axes before the last must be the same"),
        ({"q": _X[:1]}, "batch sizes must be the same"),
        ({"k": _X[:, :, :3], "v": _X[:, :, :3]}, "not a multiple of the 3 heads"),
        ({"v": np.zeros((2, 5, 4, 600), F16)}, "from 1 to 576"),
        ({"window": (3, -2)}, "window is"),
        ({"scale": float("nan")}, "must be finite"),
        ({"softcap": -1.0}, "softcap is -1"),
        ({"bias": np.zeros((5, 6), F16)}, "does not broadcast"),
        ({"block_mask": np.ones((1, 1), F16)}, "block_mask must be bool"),
        ({"sinks": np.zeros(3, F16)}, "sinks has shape"),
        (dict.fromkeys("qkv", _X[0]) | {"cu_seqlens_q": _STARTS}, "go together"),
        ({"out": _X}, "shares memory"),
        ({"config": "tile=64x32 hold=yes"}, "hold needs the specialized schedule"),
        ({"config": "tile=64x32 tma_store=yes"}, "tma_store needs the specialized schedule"),
        ({"config": "tile=0x64"}, "tile's height"),
        ({"config": "tile=64x32 splits=100000"}, "splits is 100000"),
        ({"config": "tile=256x256 stages=8"}, "bytes of LDS"),
    ],
)
def test_what_is_wrong_is_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.attention(**(dict.fromkeys("qkv", _X) | changes), device="emu:gfx942")


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1200", "sm_90a"])
def test_every_head_size_has_a_kernel(arch):
    for dims in [(1, 1), (72, 72), (160, 160), (255, 255), (256, 32), (576, 512), (575, 575)]:
        q, v = (np.zeros((1, 500, 2, dim), F16) for dim in dims)
        assert ops.explain(ops.attention, q, q, v, arch=arch).specs
        if max(dims) <= 256:
            lse = np.zeros((1, 2, 500), np.float32)
            assert ops.explain(ops.attention_backward, v, q, q, v, v, lse, arch=arch).specs
