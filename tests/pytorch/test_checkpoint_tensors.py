"""The loaders of checkpoints on PyTorch's tensors."""

import numpy as np
import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from helpers.checkpoints import KINDS, checkpoint  # noqa: E402
from rocke import ops, quantize  # noqa: E402


def as_tensors(arrays, place):
    return {
        name: torch.from_numpy(x).to(place) if isinstance(x, np.ndarray) else x
        for name, x in arrays.items()
    }


@pytest.mark.parametrize("kind", KINDS)
def test_tensors_stay_tensors_where_they_are(place, where, kind):
    loader, arrays, weight = checkpoint(np.random.default_rng(0), (2, 256, 16), kind)
    keywords = loader(**as_tensors(arrays, place))
    x = torch.eye(256, dtype=torch.float16, device=place)[::37]
    assert keywords["b"].device == x.device and keywords["b"].stride(-2) == 1
    result = ops.gemm(x, **keywords, **where).cpu().numpy()
    np.testing.assert_allclose(result, weight[:, ::37], atol=2e-3 * abs(weight).max())


@pytest.mark.parametrize("kind", ["gptq_reordered", "Q4_K"])
def test_a_compiled_call_takes_them(place, where, kind):
    loader, arrays, _ = checkpoint(np.random.default_rng(0), (256, 16), kind)
    keywords = loader(**as_tensors(arrays, place))

    def product(x):
        return ops.gemm(x, **keywords, **where)

    x = torch.linspace(-1, 1, 512).reshape(2, 256).half().to(place)
    assert torch.equal(torch.compile(product, backend="aot_eager", fullgraph=True)(x), product(x))


def test_a_compiled_layer_takes_them_as_its_weights(place, where):
    random = np.random.default_rng(0)

    def loaded(shape, kind):
        loader, arrays, _ = checkpoint(random, shape, kind)
        return loader(**as_tensors(arrays, place))

    routed = loaded((2, 256, 64), "Q4_K"), loaded((2, 32, 256), "mxfp4")
    shared = {"shared_gate_up": loaded((256, 128), "Q8_0"), "shared_down": loaded((64, 256), "awq")}
    routing = torch.ones(2, 1, device=place), torch.tensor([[1], [0]], device=place)

    def layer(x):
        return ops.fused_moe(x, *routed, *routing, **shared, **where)

    x = torch.linspace(-0.1, 0.1, 512).reshape(2, 256).half().to(place)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


def test_scales_may_be_bfloat16_parameters_and_views():
    _, arrays, _ = checkpoint(np.random.default_rng(0), (128, 16), "awq")
    tensors = as_tensors(arrays, "cpu")
    scales = torch.nn.Parameter(tensors["scales"].bfloat16().T.contiguous().T)
    assert torch.equal(quantize.from_awq(**tensors | {"scales": scales})["scale_b"], scales)
    with pytest.raises(ValueError, match="scales is on the meta device"):
        quantize.from_awq(**tensors | {"scales": scales.to("meta")})
