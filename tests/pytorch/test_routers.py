"""`route` against the routers of Transformers' models."""

import numpy as np
import pytest

from rocke import ops

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def routed(router):
    """The router's logits, weights and ids for random weights and tokens."""
    torch.manual_seed(0)
    with torch.no_grad():
        for tensor in router.state_dict().values():
            tensor.normal_(std=0.2)
        return [each.numpy() for each in router(torch.randn(24, 32))]


def by_id(weights, ids):
    order = np.argsort(ids)
    return np.take_along_axis(weights, order, -1), np.take_along_axis(ids, order, -1)


@pytest.mark.parametrize("renormalize", [False, True])
def test_it_routes_as_deepseek_v3(device, renormalize):
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

    config = transformers.DeepseekV3Config(hidden_size=32, norm_topk_prob=renormalize)
    router = DeepseekV3TopkRouter(config)
    logits, *theirs = routed(router)
    ours = ops.route(
        logits,
        config.num_experts_per_tok,
        score="sigmoid",
        bias=router.e_score_correction_bias.numpy(),
        groups=config.n_group,
        top_groups=config.topk_group,
        renormalize=renormalize,
        scale=config.routed_scaling_factor,
        device=device,
    )
    (weights, ids), (their_weights, their_ids) = by_id(*ours), by_id(*theirs)
    np.testing.assert_array_equal(ids, their_ids)
    np.testing.assert_allclose(weights, their_weights, rtol=2e-6)


def test_it_routes_as_gpt_oss(device):
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter

    config = transformers.GptOssConfig(hidden_size=32)
    logits, their_weights, their_ids = routed(GptOssTopKRouter(config))
    weights, ids = ops.route(logits, config.num_experts_per_tok, renormalize=True, device=device)
    np.testing.assert_array_equal(ids, their_ids)
    np.testing.assert_allclose(weights, their_weights, rtol=2e-6)
