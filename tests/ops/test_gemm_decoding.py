"""The kernel that decodes a quantised weight in registers for wgmma."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16
from helpers.checkpoints import KINDS, gptq, loaded
from helpers.products import seeded
from rocke.ops import explain, gemm, grouped_gemm
from rocke.quantize import from_gptq
from rocke.reference import gemm_error

F32 = np.float32


@pytest.fixture
def hopper(device):
    if not str(device).startswith("cuda"):
        pytest.skip("only Hopper has wgmma")
    return device


def check(x, keywords, config, device, op=gemm):
    result = op(x, **keywords, out_dtype=F32, config=f"decoding=yes {config}", device=device)
    assert gemm_error(result, x, **keywords) <= 1
    return result


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_each_weight_is_rounded_once(hopper, kind, dtype):
    keywords, weight = loaded(seeded(kind), (768, 72), kind)
    result = check(np.eye(768, dtype=dtype)[::5], keywords, "tile=32x64x512", hopper)
    if kind != "Q4_K":
        exact = weight[::5].astype(F32).astype(dtype).astype(F32)
        # The product with the low part of a scale may be rounded too, which can tip a near tie.
        assert (result != exact).mean() <= (0.02 if kind in ("Q6_K", "Q8_0", "gptq8") else 0)


@pytest.mark.parametrize(
    "config",
    [
        "tile=48x192x128 stages=2",
        "tile=64x128x256 cluster=2",
        "tile=32x128x256 split_k=3",
        "tile=32x128x256 split_k=2 one_launch=yes",
    ],
)
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_ragged_batches_with_an_epilogue(hopper, config, activation):
    random = seeded(config)
    keywords, _ = loaded(random, (2, 704, 266), "mxfp4")
    keywords |= {"bias": random.standard_normal(266).astype(F32), "activation": activation}
    check(random.standard_normal((2, 75, 704)).astype(BF16), keywords, config, hopper)


@pytest.mark.parametrize("kind", ["gptq_reordered", "Q4_K"])
def test_groups(hopper, kind):
    random = seeded(kind)
    keywords, _ = loaded(random, (4, 512, 72), kind)
    keywords["group_sizes"] = np.array([33, -1, 0, 70], np.int32)
    x = random.standard_normal((150, 512)).astype(BF16)
    check(x, keywords, "tile=32x64x256", hopper, grouped_gemm)


@pytest.mark.parametrize("scale", [1e-9, 1e6])
@pytest.mark.parametrize("size", [64, 256])
def test_weights_outside_float16_are_rescued(hopper, scale, size):
    random = seeded("range")
    tensors, _ = gptq(random, (256, 16), size=size, reordered=True)
    keywords = from_gptq(**tensors | {"scales": tensors["scales"].astype(F32) * scale})
    check(random.standard_normal((20, 256)).astype(F16), keywords, "tile=32x64x128", hopper)


@pytest.mark.parametrize("kind", ["gptq_reordered", "Q4_K"])
def test_a_row_has_the_same_bits_in_any_batch(device, kind):
    random = seeded(kind)
    keywords, _ = loaded(random, (512, 24), kind)
    x = random.standard_normal((70, 512)).astype(BF16)
    with rocke.batch_invariant():
        whole, one = (gemm(a, **keywords, out_dtype=F32, device=device) for a in (x, x[41:42]))
    assert gemm_error(whole, x, **keywords) <= 1
    np.testing.assert_array_equal(one, whole[41:42])


@pytest.mark.parametrize("kind", KINDS)
def test_hopper_widens_no_weight_for_some_dozen_rows(kind):
    keywords, _ = loaded(seeded(kind), (4096, 8), kind)
    for name in keywords.keys() & {"b", "scale_b", "zero_b"}:
        keywords[name] = np.broadcast_to(keywords[name][:, :1], (len(keywords[name]), 8192))
    keywords["b"] = np.asfortranarray(keywords["b"])
    plan = explain(gemm, np.zeros((64, 4096), BF16), **keywords, arch="sm_90a")
    assert plan.workspace_bytes < keywords["b"].nbytes


@pytest.mark.parametrize(
    ("arch", "config", "message"),
    [
        ("gfx942", "tile=32x64x128", "needs wgmma"),
        ("sm_90a", "tile=32x96x128", "64 or 128 columns"),
        ("sm_90a", "tile=256x128x128 stages=4", "LDS"),
        ("sm_90a", "tile=32x64x128 band=2", "takes no settings but"),
        ("sm_90a", "tile=32x64x128 repack=yes", "takes no settings but"),
    ],
)
def test_what_it_cannot_run_is_refused(arch, config, message):
    keywords, _ = loaded(seeded("refused"), (256, 8), "Q4_0")
    with pytest.raises(ValueError, match=message):
        explain(
            gemm, np.ones((8, 256), F16), **keywords, arch=arch, config=f"decoding=yes {config}"
        )
