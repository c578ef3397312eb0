"""Dropout, float32, key ranges, a gradient of lse and block masks in the backward pass."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside
from helpers.attention import pick, seeded
from helpers.extremes import candidates
from rocke import ops, reference

F32 = np.dtype(np.float32)
FUSED = "tile=128x64 atom=64 schedule=specialized fused=yes"


def drawn(random, dtype, dims, batch, queries, keys, heads, features):
    """The arguments and the keywords of a call. Padding holds NaN."""
    q = normal(random, (batch, queries, heads[0], dims[0]), dtype)
    k, v = (normal(random, (batch, keys, heads[1], dim), dtype) for dim in dims)
    options = {}
    if "causal" in features:
        options["causal"] = True
    if "window" in features:
        options["window"] = (int(random.integers(5, keys)), 3)
    if "dropout" in features:
        options |= {"dropout": 0.3, "seed": int(random.integers(2**40)), "offset": 5}
    if "blocks" in features:
        size = pick(random, (64, 64), (24, 40), (128, 16))
        shape = (batch, heads[0], -(-queries // size[0]), -(-keys // size[1]))
        options |= {"block_mask": random.random(shape) < 0.4, "block_size": size}
    if "ranges" in features:
        ranges = np.sort(random.integers(0, keys + 1, (batch, 2), dtype=np.int32))
        ranges[0] = keys // 9, keys - 3
        options["key_ranges"] = ranges
        for index, (first, end) in enumerate(ranges):
            for each in (k, v):
                each[index, :first] = each[index, end:] = np.nan
    out, lse = reference.attention(q, k, v, **options)
    if "dlse" in features:
        options["dlse"] = 4 * normal(random, lse.shape, F32)
    dout = normal(random, out.shape, dtype)
    return (dout, q, k, v, out.astype(dtype), lse.astype(F32)), options


def checked(device, args, options, config=None):
    given = {f"d{name}": nans(x.shape, x.dtype) for name, x in zip("qkv", args[1:])}
    gradients = ops.attention_backward(*args, config=config, device=device, **given, **options)
    assert reference.attention_backward_error(gradients, *args[:4], **options) <= 1, config
    copies = [each.copy() for each in gradients]
    assert all(map(only_wrote_inside, gradients))
    return copies


@pytest.fixture
def hopper(device):
    if rocke.device(device).arch != "sm_90a":
        pytest.skip("needs wgmma")
    return device


@pytest.mark.parametrize(
    ("dtype", "dims", "features"),
    [
        (F16, (24, 32), "dropout window ranges"),
        (BF16, (64, 64), "ranges causal dlse"),
        (F32, (20, 32), "dropout causal dlse"),
        (BF16, (32, 32), "blocks ranges causal"),
    ],
)
def test_features_match_float64(device, dtype, dims, features):
    random = seeded("features", features)
    checked(device, *drawn(random, dtype, dims, 2, 70, 150, (2, 1), features))


@pytest.mark.parametrize(("queries", "keys"), [(0, 9), (9, 0)])
def test_an_empty_side_gives_zeros_under_ranges_and_blocks(device, queries, keys):
    q, k = np.ones((1, queries, 1, 16), BF16), np.ones((1, keys, 1, 16), BF16)
    options = {"key_ranges": np.int32([[2, 5]]), "block_size": 16}
    options["block_mask"] = np.ones((min(queries, 1), min(keys, 1)), bool)
    lse = np.full((1, 1, queries), -np.inf, F32)
    gradients = checked(device, (q, q, k, k, 0 * q, lse), options)
    assert not any(each.any() for each in gradients)


def test_splits_share_out_a_list_within_a_range(device):
    args, options = drawn(seeded("lists"), BF16, (16, 16), 2, 90, 70, (2, 1), "blocks ranges")
    checked(device, args, options, "tile=64x16 stages=1 together=yes splits=3")


@pytest.mark.parametrize(("dtype", "more"), [(BF16, "splits=2"), (F16, "separate=yes")])
def test_the_woven_kernel_takes_every_feature(device, dtype, more):
    if not rocke.device(device).arch.startswith("gfx9"):
        pytest.skip("needs MFMA")
    features = "blocks ranges dropout causal"
    args, options = drawn(seeded("woven", more), dtype, (40, 48), 2, 140, 150, (2, 1), features)
    checked(device, args, options, f"tile=128x32 atom=32 woven=yes {more}")


@pytest.mark.parametrize("round_", range(5))
def test_every_kind_of_pass_takes_every_feature(hopper, round_):
    random = seeded("sweep", round_)
    dtype = (BF16, F16, BF16, F16, F32)[round_]
    dim = (64, 128, 256, 40, 80)[round_]
    names = ("causal", "window", "dropout", "blocks", "ranges", "dlse")
    features = [name for name in names if random.random() < 0.5]
    lengths = (int(random.integers(100, 700)) for _ in "qk")
    args, options = drawn(random, dtype, (dim, dim), 3, *lengths, (4, 2), features)
    listed = candidates(ops.attention_backward, *args, device=hopper, **options)
    fused = [config for config in listed if "fused" in config]
    for config in {None, pick(random, *listed), *fused[:: max(len(fused) // 3, 1)]}:
        checked(hopper, args, options, config)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_the_time_of_a_block_mask_falls_with_its_density(arch):
    x, lse = np.zeros((1, 2048, 1, 32), BF16), np.zeros((1, 1, 2048), F32)
    blocks = np.arange(16)

    def seconds(every):
        mask = (blocks[:, None] + blocks) % every == 0
        how = {"config": "tile=64x32 stages=1", "device": f"emu:{arch}"}
        return rocke.device(how["device"]).time(
            lambda: ops.attention_backward(
                x, x, x, x, x, lse, block_mask=mask, block_size=128, **how
            )
        )

    assert seconds(8) < 0.6 * seconds(2)


ORDERED = [
    f"{FUSED} {more} ordered=yes"
    for more in ("copy=async", "copy=tma stages=4 hold=yes alternate=yes")
]


@pytest.mark.parametrize("config", [*ORDERED, f"{FUSED} copy=tma stages=3 persistent=yes splits=2"])
@pytest.mark.parametrize(
    ("dtype", "dims", "features"),
    [
        (BF16, (64, 64), "causal"),
        (F16, (40, 56), "dropout ranges dlse"),
        (BF16, (56, 24), "blocks window ranges"),
    ],
)
def test_each_form_of_the_fused_pass_matches_float64(hopper, config, dtype, dims, features):
    args, options = drawn(seeded("fused", features), dtype, dims, 3, 333, 450, (4, 2), features)
    one, other = (checked(hopper, args, options, config) for _ in range(2))
    assert "ordered" not in config or one[0].tobytes() == other[0].tobytes()


@pytest.mark.parametrize(("dim", "copy"), [(128, "tma"), (88, "async"), (96, "tma stages=3")])
def test_wide_heads_have_integer_sums_too(hopper, dim, copy):
    args, options = drawn(seeded("wide", dim), BF16, (dim, dim), 2, 333, 450, (4, 2), "causal")
    config = f"{FUSED} copy={copy} ordered=yes"
    one, other = (checked(hopper, args, options, config) for _ in range(2))
    assert one[0].tobytes() == other[0].tobytes()


@pytest.mark.parametrize("config", ORDERED)
@pytest.mark.parametrize("case", ["rows", "key", "value", "nan"])
def test_integer_sums_lose_no_accuracy_to_a_wide_range(hopper, config, case):
    random = seeded("range", case)
    dout, q, k, v = (normal(random, (1, 400, 2, 64), BF16) for _ in range(4))
    if case == "rows":
        dout *= np.exp2(random.integers(-30, 30, (1, 400, 2, 1))).astype(BF16)
    elif case == "nan":
        dout[0, 7, 1, 0] = np.nan
    else:
        # Only the last query sees it.
        (k if case == "key" else v)[0, -1] *= BF16.type(2**30)
    out, lse = ops.attention(q, k, v, causal=True, return_lse=True, device=hopper)
    args, how = (dout, q, k, v, out, lse), {"causal": True, "device": hopper}
    got, wanted = (
        ops.attention_backward(*args, config=each, **how)[0][0, 1:-1].astype(np.float64)
        for each in (config, "tile=128x64 atom=64 schedule=specialized copy=tma")
    )
    np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted))
    errors, sizes = (np.linalg.norm(np.nan_to_num(x), axis=-1) for x in (got - wanted, wanted))
    assert (errors <= 2**-7 * sizes).all()
