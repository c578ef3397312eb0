"""The ways in which the backward pass shares out its work."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside
from helpers.attention import seeded
from rocke import ops, reference

WOVEN = "tile=128x32 atom=32 woven=yes"
WGMMA = "atom=64 schedule=specialized"


def problem(name, dtype, dims, queries=(150,), keys=(200,), heads=(2, 1), **options):
    """One dense sequence, or several ragged ones and two tokens of no sequence."""
    random = seeded(name, dims)
    leading = [(1, *queries), (1, *keys)]
    if len(queries) > 1:
        leading = [(sum(queries) + 2,), (sum(keys) + 2,)]
        options["cu_seqlens_q"], options["cu_seqlens_k"] = (
            np.cumsum([0, *each], dtype=np.int32) for each in (queries, keys)
        )
    q = normal(random, (*leading[0], heads[0], dims[0]), dtype)
    k, v = (normal(random, (*leading[1], heads[1], dim), dtype) for dim in dims)
    out, lse = reference.attention(q, k, v, **options)
    dout = normal(random, out.shape, dtype)
    return (dout, q, k, v, out.astype(dtype), lse.astype(np.float32)), options


def checked(device, config, args, options):
    given = {f"d{name}": nans(x.shape, x.dtype) for name, x in zip("qkv", args[1:])}
    gradients = ops.attention_backward(*args, config=config, device=device, **given, **options)
    assert reference.attention_backward_error(gradients, *args[:4], **options) <= 1, config
    copies = [each.copy() for each in gradients]
    assert all(map(only_wrote_inside, gradients))
    return copies


def arch_of(device):
    return rocke.device(device).arch


def general(device):
    return (
        f"tile=64x64 {WGMMA} copy=async" if arch_of(device) == "sm_90a" else "tile=64x16 stages=1"
    )


@pytest.fixture
def cdna(device):
    if not arch_of(device).startswith("gfx9"):
        pytest.skip("needs MFMA")
    return device


@pytest.mark.parametrize("more", ["together=yes", "separate=yes together=yes splits=3"])
def test_sweeps_that_share_a_launch_cover_every_head_and_tile(device, more):
    shape = {"queries": (70,), "keys": (130,), "heads": (6, 3), "window": (40, 3)}
    checked(device, f"{general(device)} {more}", *problem("together", BF16, (32, 24), **shape))


def test_a_shared_launch_takes_a_band_that_is_short_of_heads(device):
    # With 64 tiles of keys a band has four KV heads.
    shape = {"queries": (3,), "keys": (4096,), "heads": (5, 5), "window": (70, 0)}
    checked(
        device, f"{general(device)} together=yes band=1", *problem("band", BF16, (8, 8), **shape)
    )


def test_splits_give_the_same_bits_each_time_even_if_some_have_no_step(device):
    shape = {"queries": (70, 0, 9), "keys": (30, 5, 66), "heads": (3, 1), "causal": True}
    args, options = problem("splits", F16, (40, 72), **shape)
    one, other = (checked(device, f"{general(device)} splits=7", args, options) for _ in range(2))
    assert all(x.tobytes() == y.tobytes() for x, y in zip(one, other))


@pytest.mark.parametrize(
    ("dtype", "dims", "more", "shape"),
    [
        (BF16, (128, 128), "", {"causal": True}),
        (
            F16,
            (72, 40),
            "splits=5",
            {"queries": (1, 70, 0), "keys": (40, 133, 3), "window": (9, 4)},
        ),
        (BF16, (256, 200), "separate=yes", {"queries": (70,), "keys": (33,), "heads": (1, 1)}),
    ],
)
def test_the_woven_kernel_matches_float64(cdna, dtype, dims, more, shape):
    checked(cdna, f"{WOVEN} {more}", *problem("woven", dtype, dims, **shape))


@pytest.mark.parametrize("row", [0, 199])
def test_each_split_finds_the_one_row_of_large_logits_among_its_own(cdna, row):
    (dout, q, k, v, _, _), _ = problem("large", BF16, (64, 64), (200,), (40,), (4, 2))
    # Whole multiples of 2^20, so float32 holds this row's scores and their ties exactly.
    k[..., 0], q[0, row, 3] = np.arange(40)[:, None] % 3, 0
    q[0, row, 3, 0] = 2**23
    out, lse = ops.attention(q, k, v, return_lse=True, device=cdna)
    args = dout, q, k, v, out, lse
    dv = ops.attention_backward(*args, config=f"{WOVEN} splits=3", device=cdna)[2]
    exact = reference.attention_backward(*args[:4])[2]
    assert np.linalg.norm(dv.astype(np.float64) - exact) <= 2**-7 * np.linalg.norm(exact)


def test_the_fused_pass_takes_splits_and_any_head_size(device):
    if arch_of(device) != "sm_90a":
        pytest.skip("needs wgmma")
    for dim, tile in ((40, "128x128"), (72, "128x64"), (104, "128x64")):
        config = f"tile={tile} {WGMMA} copy=async fused=yes splits=3"
        shape = {"queries": (200, 0, 70), "keys": (300, 5, 129), "causal": True}
        checked(device, config, *problem("fused", F16, (dim, dim), **shape))


@pytest.mark.parametrize(
    ("arch", "config", "options", "message"),
    [
        ("gfx1201", WOVEN, {}, "woven needs MFMA"),
        ("gfx942", WOVEN, {"softcap": 2.0}, "woven takes no softcap"),
        ("gfx942", f"{WOVEN} stages=3", {}, "its own pipeline"),
        ("gfx942", "together=yes", {"queries": (9, 9), "keys": (9, 9)}, "needs a dense batch"),
        ("sm_90a", f"tile=128x64 {WGMMA} fused=yes separate=yes", {}, "neither separate"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(arch, config, options, message):
    args, options = problem("refused", BF16, (64, 64), **options)
    with pytest.raises(ValueError, match=message):
        ops.explain(ops.attention_backward, *args, config=config, arch=arch, **options)
