"""Weights that are packed once, which gemm then never copies."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, scattered
from helpers.products import (
    E2M1,
    E2M3,
    E4M3,
    E8M0,
    INT4,
    candidates,
    one_in_turn,
    scales,
    seeded,
    values,
)
from rocke import _native, quantize
from rocke.ops import explain, gemm, grouped_gemm, prepack
from rocke.reference import gemm_error, product_error

F32 = np.float32
# The types of a and b, K, and the blocks of K that share a scale.
KINDS = [
    (BF16, BF16, 133, None),
    (F32, F32, 70, None),
    (np.int8, np.int8, 200, None),
    (E4M3, E4M3, 384, 128),
    (F16, E4M3, 131, None),
    (BF16, INT4, 256, 64),
    (F16, INT4, 77, None),
    (E2M1, E2M1, 288, 32),
    (E2M1, E2M1, 33, 32),
    (E2M3, E2M3, 128, 32),
]


def problem(kind, m, n):
    left, right, k, block = KINDS[kind]
    random = seeded(kind)
    a, weight, of_a = values(random, (m, k), left), {"b": values(random, (k, n), right)}, {}
    if block:
        dtype, count = E8M0 if block == 32 else F32, -(-k // block)
        weight |= {"scale_b": scales(random, (n, count), dtype).T, "block_b": (block, 1)}
        if np.dtype(left).itemsize == 1:
            of_a = {"scale_a": scales(random, (m, count), dtype), "block_a": (1, block)}
    return a, weight, of_a


@pytest.mark.parametrize("kind", range(len(KINDS)))
def test_a_packed_weight_has_the_same_values(device, kind):
    one_in_turn(device, kind)
    a, weight, of_a = problem(kind, 19, 70)
    out = gemm(a, **prepack(**weight, device=device), **of_a, out_dtype=F32, device=device)
    allowed = product_error(rocke.device(device).arch, a, weight["b"])
    assert gemm_error(out, a, **weight, **of_a, product_error=allowed) <= 1


@pytest.mark.parametrize("kind", range(len(KINDS)))
def test_no_candidate_copies_a_packed_weight(kind):
    n = 200
    for m in (3, 2000):
        a, weight, of_a = problem(kind, m, n)
        keywords = prepack(**weight, device="emu:gfx950") | of_a
        for arch in _native.known_arches():
            for config in candidates(a, device=None, arch=arch, **keywords)[:3]:
                plan = explain(gemm, a, config=config, arch=arch, **keywords)
                copies = sum(family == "gemm_repack" for family, _ in plan.specs)
                # With three rows, a copy of b would not fit in the workspace.
                if m == 3 and "split" not in config and "stream" not in config:
                    assert plan.workspace_bytes < keywords["b"].nbytes
                assert copies <= 1 + bool(of_a)


def test_a_copy_of_a_prepacked_weight_is_refused():
    a, b = np.zeros((64, 256), E4M3), np.zeros((256, 128), E4M3)
    with pytest.raises(ValueError, match="as prepack does, contiguous along K"):
        explain(gemm, a, b, prepacked=True, arch="gfx950")
    config = explain(gemm, a, b, arch="gfx950").config
    with pytest.raises(ValueError, match="would copy the prepacked b"):
        explain(gemm, a, b, prepacked=True, config=config, arch="gfx950")


@pytest.mark.parametrize("n", [64, 67])
def test_only_the_scales_of_a_are_copied_beside_packed_ones_of_any_length(n):
    random, where = seeded(), {"device": "emu:gfx950"}
    a, scale_a = quantize.microscaled(random.standard_normal((24, 512)), E2M1, -1)
    b, scale_b = quantize.microscaled(random.standard_normal((512, n)), E2M1, -2)
    given = prepack(b, scale_b=scale_b, **where) | {"scale_a": scale_a} | where
    config = explain(gemm, a, **given).config.replace("repack_scales=yes", "")
    plain = explain(gemm, a, **given, config=config)
    config += " repack_scales=yes"
    assert len(explain(gemm, a, **given, config=config).kernels) == len(plain.kernels) + 1
    out = gemm(a, **given, config=config)
    assert gemm_error(out, a, b, scale_a=scale_a, scale_b=scale_b) <= 1


def test_groups_of_quantised_weights_and_scattered_batches(device):
    random = seeded()
    a, sizes = values(random, (30, 128), F16), np.int32([3, 0, 27])
    weight = quantize.int4(random.standard_normal((3, 128, 40)), 64)
    out = grouped_gemm(a, group_sizes=sizes, **prepack(**weight, device=device), device=device)
    assert gemm_error(out, a, group_sizes=sizes, **weight) <= 1
    b = scattered(random, values(random, (2, 3, 2, 9, 5), F16))
    for each in (b, np.broadcast_to(b[:1], b.shape), b[:, :, :, :0]):
        np.testing.assert_array_equal(prepack(each, device=device)["b"], each)


def test_a_weight_can_be_packed_in_compiled_code():
    torch = pytest.importorskip("torch")
    x, w = torch.randn(5, 70).half(), torch.randn(70, 24).half()
    where = {"device": "emu:gfx942"}
    product = torch.compile(
        lambda x, w: gemm(x, **prepack(w, **where), **where), backend="aot_eager"
    )
    torch.testing.assert_close(product(x, w), x @ w, atol=0.02, rtol=0.01)
