"""Grouped products whose tiles come from a list, and those whose tiles are as tall as need be."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, strided
from rocke import ops, reference
from rocke.catalogue.moe import FusedMoe


def ragged(rows, stages, more=""):
    return (
        f"tile={rows}x256x64 waves=1x2 atom=64x{rows}x16 schedule=specialized copy=tma "
        f"stages={stages} store=tma persistent=yes ragged=yes {more}"
    )


def check(device, sizes, m, n, k, dtype, by_rows=True, config=None, **keywords):
    random = np.random.default_rng(m)
    a = strided(normal(random, (m, k), dtype))
    b = normal(random, (len(sizes), n, k) if by_rows else (len(sizes), k, n), dtype)
    b = b.swapaxes(1, 2) if by_rows else b
    keywords["bias"] = normal(random, (len(sizes), n), np.float32) if keywords.get("bias") else None
    out = nans((m, n // 2 if "activation" in keywords else n), dtype, (n + 8, 1))
    ops.grouped_gemm(a, b, sizes, out=out, device=device, config=config, **keywords)
    assert reference.gemm_error(out, a, b, group_sizes=sizes, **keywords) <= 1
    assert only_wrote_inside(out)


@pytest.mark.parametrize(("groups", "m"), [(17, 300), (1100, 90), (256, 700)])
def test_many_groups_of_any_sizes(device, groups, m):
    random = np.random.default_rng(groups)
    sizes = random.integers(-2, 9, groups, np.int32) * (random.random(groups) < 16 / groups)
    sizes[[3, -2]] = 150 if groups != 1100 else 1, 2**31 - 1 if groups == 256 else 5
    sizes[-1] = 2**31 - 1 if groups == 256 else 0
    check(device, sizes[::-1].copy()[::-1], m, 24, 40, BF16, bias=True)


@pytest.fixture
def hopper(device):
    if rocke.device(device).arch != "sm_90a":
        pytest.skip("needs wgmma")
    return device


@pytest.mark.parametrize(
    ("config", "keywords"),
    [
        (ragged(176, 3), {"activation": "swiglu", "bias": True}),
        (ragged(128, 4, "alternate=yes"), {}),
        (ragged(64, 5), {"activation": "geglu", "by_rows": False}),
    ],
)
def test_tiles_of_every_height(hopper, config, keywords):
    sizes = np.int32([*range(0, 200, 7), 530, -4, 1300])
    check(hopper, sizes, sizes.sum() + 50, 592, 328, F16, config=config, **keywords)


@pytest.mark.parametrize("fields", [{}, {"interleaved": True, "bias": True}])
def test_a_layer_gathers_its_tokens_in_the_loader(hopper, fields):
    config = f"{ragged(64, 4, 'gathers=yes')}; {ragged(64, 5)}"
    problem = FusedMoe(7000, 5, hidden=328, inner=168, config=config, **fields)
    assert problem.check(rocke.device(hopper)).passed


@pytest.mark.parametrize(
    ("config", "message"),
    [(ragged(208, 3), "16 to 192 rows"), (ragged(176, 6), "do not fit in LDS")],
)
def test_refusals(config, message):
    with pytest.raises(ValueError, match=message):
        FusedMoe(700, config=f"{config};").plan("sm_90a")
