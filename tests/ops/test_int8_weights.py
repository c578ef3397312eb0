"""An int8 weight in groups is exact, unless its format lets it be rounded with its scale."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16, normal
from rocke import ops, reference

ROUNDED = {"b_format": "int8"}


def weight(random, shape):
    """[..., K, N], stored as the quick kernels need it."""
    *lead, k, n = shape
    b = random.integers(-128, 128, (*lead, n, k), np.int8).swapaxes(-1, -2)
    scale = (random.uniform(1, 2, (*lead, k // 32, n)) / 1024).astype(F16)
    return {"b": b, "scale_b": scale, "block_b": (32, 1)}


def rounded(given, dtype):
    scales = given["scale_b"].astype(float).repeat(32, -2)
    return (given["b"] * scales).astype(dtype).astype(float)


@pytest.mark.parametrize("named", [{}, ROUNDED])
@pytest.mark.parametrize(("m", "dtype"), [(12, BF16), (40, F16), (300, BF16)])
def test_a_product_is_rounded_only_if_it_asks(device, m, dtype, named):
    random = np.random.default_rng(m)
    a, given = normal(random, (m, 128), dtype), weight(random, (128, 48))
    out = ops.gemm(a, **given, **named, out_dtype="f32", device=device)
    assert reference.gemm_error(out, a, **given, **named) <= 1
    coarse = (a.astype(float) @ rounded(given, dtype)).astype(np.float32)
    assert (reference.gemm_error(coarse, a, **given, **named) <= 1) == bool(named)


@pytest.mark.parametrize("named", [{}, ROUNDED])
def test_a_widened_copy_is_rounded_only_if_it_asks(device, named):
    random = np.random.default_rng(0)
    a, given = normal(random, (64, 128), BF16), weight(random, (128, 64))
    given["zero_b"] = random.integers(-128, 128, (4, 64), np.int8)
    atom = "16x8x16" if device.startswith("cuda") else "16x16x16"
    config = f"tile=32x32x32 waves=2x2 atom={atom} repack=yes"
    out = ops.gemm(a, **given, **named, out_dtype="f32", config=config, device=device)
    assert reference.gemm_error(out, a, **given, **named) <= 1
    assert (reference.gemm_error(out, a, **given) > 1) == bool(named)


@pytest.mark.parametrize("named", [{}, ROUNDED])
def test_groups_and_prepacked_weights_keep_the_format(device, named):
    random = np.random.default_rng(1)
    a, given = normal(random, (50, 128), BF16), weight(random, (2, 128, 32)) | named
    packed, sizes = ops.prepack(**given, device=device), np.int32([31, 19])
    assert packed.get("b_format") == named.get("b_format")
    out = ops.grouped_gemm(a, group_sizes=sizes, **packed, out_dtype="f32", device=device)
    assert reference.gemm_error(out, a, group_sizes=sizes, **given) <= 1


@pytest.mark.parametrize("named", [{}, ROUNDED])
@pytest.mark.parametrize("config", [None, ";"])
def test_a_layer_is_rounded_only_if_it_asks(device, config, named):
    random = np.random.default_rng(2)
    weights = [weight(random, (2, 64, n)) | named for n in (128, 64)]
    x, routing = normal(random, (20, 64), BF16), (np.ones((20, 1), F16), np.int32([[0], [1]] * 10))
    out = ops.fused_moe(x, *weights, *routing, out_dtype="f32", config=config, device=device)
    assert reference.fused_moe_error(out, x, *weights, *routing) <= 1
    coarse = [rounded(each, BF16).swapaxes(1, 2) for each in weights]
    coarse = reference.fused_moe(x, *coarse, *routing).astype(np.float32)
    assert (reference.fused_moe_error(coarse, x, *weights, *routing) <= 1) == bool(named)


@pytest.mark.parametrize(
    ("arch", "config"),
    [
        ("sm_90a", "tile=64x128x256 stages=3 decoding=yes"),
        ("gfx942", "tile=32x128x128 waves=1x4 atom=16x16x16 fold=yes"),
    ],
)
def test_kernels_that_round_need_the_format(arch, config):
    given = weight(np.random.default_rng(3), (256, 128)) | {"a": np.zeros((64, 256), BF16)}
    ops.explain(ops.gemm, **given, **ROUNDED, arch=arch, config=config)
    with pytest.raises(ValueError, match="b_format=int8"):
        ops.explain(ops.gemm, **given, arch=arch, config=config)
