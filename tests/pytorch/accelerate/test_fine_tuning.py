"""Whole training runs: published models on an emulated Radeon, and small ones on a GPU."""

# ruff: noqa: E402
import copy

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers", exc_type=ImportError)

from helpers.tiny_models import build
from rocke.torch import accelerate, host_device

TOKENS = torch.tensor([[464, 3797, 3332, 319, 262, 2603]])
BIAS = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"


def published(loader, name, **fewer_layers):
    """With its default settings, which are float32 and dropout."""
    try:
        return loader.from_pretrained(name, **fewer_layers).train()
    except OSError:
        pytest.skip(f"needs {name}")


def seeded_loss(model):
    torch.manual_seed(0)
    return model(input_ids=TOKENS, labels=TOKENS).loss


def assert_it_learns(model, ran, layers):
    """Each step draws the same dropout, so its loss must fall."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 1e-4), []
    ran.clear()
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(seeded_loss(model))
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0]
    assert ran["attention"] == ran["attention_backward"] == 2 * layers


def test_distilgpt2_trains_on_a_radeon(ran):
    model = published(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", n_layer=1)
    assert model.dtype == torch.float32 and model.config.attn_pdrop > 0
    with host_device("emu:gfx1151"):
        assert_it_learns(accelerate(model, only=["attention", "norms"]), ran, 1)


def test_t5_trains_its_relative_bias_on_a_radeon(ran):
    fewer = {"num_layers": 1, "num_decoder_layers": 1}
    model = published(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", **fewer)
    assert model.dtype == torch.float32 and model.config.dropout_rate > 0
    with host_device("emu:gfx1201"):
        accelerate(model, only=["attention", "norms"])
        # No other implementation draws the same dropout, so the check is a difference of losses.
        bias = model.get_parameter(BIAS)
        (grad,) = torch.autograd.grad(seeded_loss(model), bias)
        change, losses = 0.02 * grad / grad.norm(), []
        with torch.no_grad():
            for factor in (1, -2):
                bias += factor * change
                losses.append(seeded_loss(model).item())
        assert losses[0] - losses[1] == pytest.approx(0.04 * grad.norm().item(), rel=0.03)
        assert_it_learns(model, ran, 3)


def losses_of(model, call=None):
    """Of 200 steps on fresh sequences, in which one of two tokens follows each."""
    random, losses = torch.Generator().manual_seed(0), []
    follower = torch.randint(3, 128, (128, 2), generator=random)
    tokens = [torch.randint(3, 128, (200, 16), generator=random)]
    for choice in torch.randint(2, (47, 200, 16), generator=random):
        tokens.append(follower[tokens[-1], choice])
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    for batch in torch.stack(tokens, -1).to(model.device):
        loss = (model if call is None else call)(
            input_ids=batch, labels=batch, use_cache=False
        ).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.parametrize("way", ["accelerate", "backend"])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_the_losses_follow_pytorchs_for_200_steps(gpu, ran, name, way):
    model = build(name, torch.bfloat16, gpu).train()
    wide, plain = losses_of(copy.deepcopy(model).float()), losses_of(copy.deepcopy(model))
    call = accelerate(model) if way == "accelerate" else torch.compile(model, backend="rocke")
    ours = losses_of(model, call)
    assert wide[-1] < wide[0] / 4
    assert (ours - wide).abs().mean() <= 1.5 * (plain - wide).abs().mean()
    assert ran["attention_backward"] == 400
    experts = ran["fused_moe_backward"] + ran["grouped_gemm_backward"]
    assert (ran["gemm_activation_backward"] if name == "llama" else experts) >= 400
