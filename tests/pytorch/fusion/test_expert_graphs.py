"""Layers of experts in graphs that record gradients."""

import copy

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
pytest.importorskip("transformers")

from helpers import tiny_models  # noqa: E402
from helpers.fusion import Compiled  # noqa: E402
from rocke.torch import accelerate  # noqa: E402


@pytest.mark.parametrize(
    ("name", "accelerated"), [("qwen3_moe", True), ("gpt_oss", False), ("deepseek_v3", False)]
)
def test_a_block_and_its_router_train_beside_an_auxiliary_loss(name, accelerated, place):
    """Two experts lead by far, or else all are taken, so that no rounding changes the choice."""
    changes = {"num_experts_per_tok": 4} if name == "qwen3_moe" else {}
    block = tiny_models.build(name, torch.bfloat16, place, **changes).train().model.layers[-1].mlp
    for key, tensor in block.state_dict().items():
        if key.endswith(("e_score_correction_bias", "router.bias")):
            tensor[:2] += 3
    plain = copy.deepcopy(block).float()
    plain.experts.config._experts_implementation = "eager"
    if accelerated:
        accelerate(block, only="experts")

    def losses(block, x):
        router = block.router if name == "gpt_oss" else block.gate
        logits, weights, ids = router(x)
        out = x + block.experts(x, ids, weights)
        return out, logits.float().softmax(-1).mean(0).square().sum()

    x = torch.randn(11, block.experts.config.hidden_size).to(place, torch.bfloat16)
    compiled, found = Compiled(losses, fullgraph=True), []
    for function, module, given in ((compiled.compiled, block, x), (losses, plain, x.float())):
        own = [each for key, each in module.named_parameters() if "shared" not in key]
        out, balance = function(module, leaf := given.clone().requires_grad_())
        found.append(torch.autograd.grad((out * x).sum() + 20 * balance, [leaf, *own]))
    assert any(each.startswith("route") for each in compiled.fused)
    assert any(each.startswith("fused_moe") and "residual" in each for each in compiled.fused)
    for ours, exact in zip(*found):
        assert (ours - exact).norm() <= 2**-5 * exact.norm()
