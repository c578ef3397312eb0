"""The tiled kernel with several b in one launch, and with epilogues that overlap its products."""

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, strided
from helpers.products import seeded
from rocke.ops import explain, gemm
from rocke.reference import gemm_error


def wgmma(rows, columns, more=""):
    groups = 1 if "teams=2" in more else min(rows // 64, 2)
    return (
        f"tile={rows}x{columns}x64 waves={groups}x1 atom=64x{columns}x16 schedule=specialized "
        f"copy=tma stages=4 store=tma persistent=yes band=4 {more}"
    )


TEAMS = wgmma(128, 128, "teams=2")
_ANY = ["tile=32x64x32 band=2", "tile=32x64x32 split_k=3", "tile=32x64x32 split_k=2 one_launch=yes"]
_CDNA = [
    *_ANY,
    "tile=64x64x32 copy=direct store=direct stream_k=yes",
    "tile=128x64x32 schedule=pingpong persistent=yes dies=8 chunk=2",
]
_JOINING = {
    "sm_90a": [
        *(f"atom=16x8x16 {config}" for config in _ANY),
        wgmma(128, 128, "cluster=2"),
        wgmma(64, 128, "split_k=3"),
        wgmma(128, 128, "split_k=2 one_launch=yes"),
        TEAMS,
    ],
    **dict.fromkeys(["gfx90a", "gfx942", "gfx950"], _CDNA),
}


def joining(device):
    return _JOINING.get(rocke.device(device).arch, _ANY)


def weights(random, k, widths, dtype=BF16):
    return tuple(strided(normal(random, (n, k), dtype)).T for n in widths)


def check(device, a, b, out, config, **keywords):
    before = {"c": out.copy()} | keywords
    if keywords.get("residual") is out:
        before["residual"] = before["c"]
    gemm(a, b, out=out, device=device, config=config, **keywords)
    assert gemm_error(out, a, b, **before) <= 1, config
    assert only_wrote_inside(out), config


def test_each_b_makes_its_own_columns(device):
    for turn, config in enumerate(joining(device)):
        random = seeded(config)
        widths = [(136, 24, 72), (40, 131, 9)][turn % 2]
        a, b = normal(random, (150, 200), BF16), weights(random, 200, widths)
        bias = tuple(
            None if i == turn % 4 else strided(normal(random, n, BF16))
            for i, n in enumerate(widths)
        )
        out = strided(normal(random, (150, sum(widths)), BF16))
        check(device, a, b, out, f"{config} joined=yes", bias=bias, residual=out)


def test_two_b_are_the_gate_and_the_values(device):
    for turn, config in enumerate(joining(device)):
        random = seeded(config)
        a, b = normal(random, (70, 200), F16), weights(random, 200, (88, 88), F16)
        bias = (None if turn % 2 else normal(random, 88, F16), normal(random, 88, F16))
        out = nans((70, 88), F16)
        check(device, a, b, out, f"{config} joined=yes", bias=bias, activation="swiglu")


@pytest.mark.parametrize("seed", range(3))
def test_joined_b_have_a_batch_and_strides_of_their_own(device, seed):
    random = seeded(seed)
    a = normal(random, (2, 40, 50), F16)
    b = tuple(
        strided(normal(random, (2, 50, n), F16), (batch * 50 * pitch, pitch, 1), offset)
        for n, pitch, batch, offset in ((24, 24, 1, 0), (35, 37, 2, 1), (8, 16, 3, 4))
    )
    bias = [
        tuple(normal(random, (40, n), np.float32) for n in (24, 35, 8)),
        (normal(random, (40, 1), F16), None, normal(random, (40, 1), F16)),
        (None, normal(random, 1, F16), normal(random, 1, F16)),
    ][seed]
    out = scattered(random, normal(random, (2, 40, 67), F16))
    check(device, a, b, out, f"{joining(device)[seed]} joined=yes", bias=bias, beta=0.5)


@pytest.mark.parametrize(
    ("widths", "block", "activation"),
    [((41, 70, 9), 1, None), ((64, 192), 64, None), ((45, 45), 1, "swiglu")],
)
def test_joined_b_share_the_scales_of_their_columns(device, widths, block, activation):
    random = seeded(widths)
    a, b = normal(random, (50, 96), F16), weights(random, 96, widths, F16)
    scale_b = random.uniform(0.5, 2, (1, sum(widths) // block)).astype(np.float32)
    out = nans((50, widths[0] if activation else sum(widths)), F16)
    for config in joining(device)[:2]:
        check(device, a, b, out, f"{config} joined=yes", scale_b=scale_b, activation=activation)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1151", "gfx1201", "sm_90a"])
def test_the_dispatcher_joins_the_products_of_a_prompt(arch):
    a = np.zeros((1000, 1024), BF16)
    for widths, activation in (((1024, 256, 256), None), ((3072, 3072), "swiglu")):
        b = tuple(np.zeros((n, 1024), BF16).T for n in widths)
        assert "joined=yes" in explain(gemm, a, b, activation=activation, arch=arch).config


def test_b_that_one_launch_cannot_take_are_refused():
    a, b = np.zeros((64, 64), F16), np.zeros((64, 64), F16)
    for others, keywords, reason in (
        ((b.T,), {}, "same axis"),
        ((b, b), {"activation": "swiglu"}, "the gate and the values"),
        ((b,), {"bias": (b[0], b[0].astype(np.float32))}, "biases differ"),
    ):
        with pytest.raises(ValueError, match=reason):
            explain(gemm, a, (b, *others), config="joined=yes", arch="gfx942", **keywords)


def test_two_teams_are_refused_where_they_would_share_a_barrier():
    a = np.zeros((256, 256), F16)
    for more, reason in (("store=shuffle", "store=tma"), ("split_k=2", "a split K")):
        with pytest.raises(ValueError, match=reason):
            explain(gemm, a, a, config=f"{TEAMS} {more}", arch="sm_90a")


@rk.kernel
def mixed(x, row, column, matrix, per_column, per_row):
    return x * matrix + per_column - per_row


@pytest.mark.parametrize(
    "config",
    [
        TEAMS,
        wgmma(128, 160, "teams=2 stages=5"),
        wgmma(128, 192, "teams=2 cluster=2"),
        wgmma(128, 256, "cluster=2"),
        wgmma(128, 160, "split_last=2 one_launch=yes"),
        wgmma(128, 256),
        wgmma(128, 72, "swap=yes"),
        wgmma(128, 192, "swap=yes"),
        wgmma(128, 176, "swap=yes teams=2"),
    ],
)
def test_inputs_that_are_fetched_early_meet_their_own_tiles(device, config):
    if rocke.device(device).arch != "sm_90a":
        pytest.skip("these are wgmma's tiles")
    # Each workgroup has several tiles, whose steps are fewer than the stages or more.
    for k, widths in ((40, (3080,)), (456, (2056, 520, 504))):
        random = seeded(config, k)
        m, n = 3000, sum(widths)
        a, b = normal(random, (m, k), BF16), weights(random, k, widths)
        out = strided(normal(random, (m, n), BF16))
        bias = tuple(normal(random, n, BF16 if k > 64 else np.float32) for n in widths)
        own = config + " joined=yes" * (len(b) > 1)
        check(device, a, b, out, own, bias=bias, activation="gelu", residual=out)
    if "swap" in config:
        return
    operands = tuple(normal(random, shape, BF16) for shape in ((m, n), n, (m, 1)))
    keywords = {"residual": normal(random, (m, n), BF16), "operands": operands}
    result = gemm(a, b, epilogue=mixed, device=device, config=own, **keywords)
    assert (
        gemm_error(result, a, b, epilogue=lambda x, _, __, u, v, w: x * u + v - w, **keywords) <= 1
    )


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_joining_changes_no_bit_under_batch_invariance(device, activation):
    random = seeded()
    rows = 3000 if rocke.device(device).arch == "sm_90a" else 70
    a, b = normal(random, (rows, 136), BF16), weights(random, 136, (rows // 5 * 4,) * 2)
    keywords = {"activation": activation, "device": device}
    with rocke.batch_invariant():
        whole = gemm(a, np.concatenate(b, axis=1), **keywords)
        np.testing.assert_array_equal(gemm(a, b, **keywords), whole)
        np.testing.assert_array_equal(gemm(a[:3], b, **keywords), whole[:3])
