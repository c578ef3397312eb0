"""Whole models give PyTorch's results after `accelerate`, and do run on the kernels."""

import copy

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
pytest.importorskip("transformers")

from helpers.tiny_models import NAMES, ROUTED, build, error, sample_inputs, tiny_model  # noqa: E402
from rocke.torch import accelerate  # noqa: E402

# Of the largest logit, against float32 on the same weights.
BOUNDS = {torch.float32: 2e-5, torch.float16: 1e-2}
DECODER = {"gemm", "rms_norm", "attention"}
OPS = {
    "qwen3_next": DECODER | {"causal_conv1d", "gated_delta_rule", "elementwise"},
    "bert": {"gemm", "layer_norm", "attention"},
    "vit": {"gemm", "layer_norm", "attention", "conv2d"},
    "resnet": {"gemm", "conv2d"},
}
EXPERTS = {torch.float32: {"moe_sort", "grouped_gemm"}, torch.float16: {"fused_moe"}}


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def unrouted(name, dtype, place, **changes):
    """Every token takes all the experts that it may, so that a rounding cannot change its route."""
    more = {"num_experts_per_tok": 4} if name in ROUTED and dtype != torch.float32 else {}
    more |= {"n_routed_experts": 4, "n_group": 1} if more and name == "deepseek_v3" else {}
    return build(name, dtype, place, **more | changes)


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_logits_are_pytorchs(place, ran, name, dtype):
    model, inputs = unrouted(name, dtype, place), sample_inputs(name, dtype, place, padding="left")
    wide = {key: each.float() if each.is_floating_point() else each for key, each in inputs.items()}
    seen = inputs["attention_mask"].bool() if "attention_mask" in inputs else ...
    wanted = copy.deepcopy(model).float()(**wide).logits[seen]
    accelerate(model)
    assert error(model(**inputs).logits[seen], wanted) <= BOUNDS[dtype]
    assert ran.keys() == OPS.get(name, DECODER) | (EXPERTS[dtype] if name in ROUTED else set())


@pytest.mark.parametrize("name", ["gemma3", "deepseek_v3", "gpt_oss", "qwen3_next"])
def test_cached_decoding_gives_pytorchs_logits(place, ran, name):
    model, inputs = build(name, device=place), sample_inputs(name, device=place, padding="left")
    how = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    how |= {"output_logits": True, "return_dict_in_generate": True}
    wanted = torch.stack(model.generate(**inputs, **how).logits)
    accelerate(model)
    assert error(torch.stack(model.generate(**inputs, **how).logits), wanted) <= 2e-5
    assert ran["gated_delta_step"] == (2 if name == "qwen3_next" else 0)


@pytest.mark.parametrize(
    ("kind", "ops"),
    [
        ("qwen3_5_text", {"causal_conv1d", "gated_delta_rule", "gated_delta_step"}),
        ("kimi_linear", {"causal_conv1d", "gated_delta_rule", "gated_delta_step"}),
        ("mamba2", {"causal_conv1d", "elementwise"}),
        ("cohere", {"layer_norm"}),
    ],
)
def test_other_recurrent_layers_and_norms_are_taken(place, ran, kind, ops):
    model = tiny_model(kind, "eager").to(place).float()
    tokens = sample_inputs("llama", device=place)["input_ids"]
    how = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
    how |= {"output_logits": True, "return_dict_in_generate": True}
    wanted = torch.stack(model.generate(tokens, **how).logits)
    accelerate(model, only=["linear_attention", "norms"])
    assert error(torch.stack(model.generate(tokens, **how).logits), wanted) <= 2e-5
    assert ops <= ran.keys()


@torch.no_grad()
def test_linear_attention_keeps_packed_sequences_apart(place):
    model, tokens = build("qwen3_next", device=place), torch.arange(3, 15, device=place)[None]
    wanted = torch.cat([model(part).logits for part in tokens.split([5, 7], 1)], 1)
    starts = torch.tensor([0, 5, 12], dtype=torch.int32, device=place)
    packing = {
        "position_ids": torch.tensor([[*range(5), *range(7)]], device=place),
        "seq_idx": torch.tensor([[0] * 5 + [1] * 7], dtype=torch.int32, device=place),
        "cu_seq_lens_q": starts,
        "cu_seq_lens_k": starts,
    }
    accelerate(model)
    assert error(model(tokens, use_cache=False, **packing).logits, wanted) <= 2e-5


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("gpt_oss", torch.float32),
        ("qwen3_next", torch.float16),
        ("gemma3", torch.float16),
        ("bert", torch.float32),
        ("resnet", torch.float32),
    ],
    ids=str,
)
def test_training_has_pytorchs_gradients(place, name, dtype):
    """BERT's dropout is off, since two implementations need not draw the same numbers."""
    none = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0)
    model = unrouted(name, dtype, place, **none if name == "bert" else {}).train()
    inputs, plain = sample_inputs(name, dtype, place, padding="right"), copy.deepcopy(model).float()
    accelerate(model)
    for each in (model, plain):
        each(**inputs).logits[:, :9].float().square().sum().div(64).backward()
    largest = max(each.grad.norm() for each in plain.parameters())
    for (key, ours), theirs in zip(model.named_parameters(), plain.parameters()):
        allowed = 5 * BOUNDS[dtype] * (theirs.grad.norm() + largest / 100)
        assert (ours.grad - theirs.grad).norm() <= allowed, key


def test_attention_weights_are_left_to_pytorch(place, ran):
    model = build("llama", torch.float16, place, attention_dropout=0.5)
    inputs = sample_inputs("llama", device=place)
    model.set_attn_implementation("eager")
    wanted = model(**inputs, output_attentions=True)
    accelerate(model, only="attention")
    given = model(**inputs, output_attentions=True)
    assert error(torch.stack(given.attentions), torch.stack(wanted.attentions)) <= 1e-2
    dropped = model.train()(**inputs, output_attentions=True)
    assert error(dropped.logits, wanted.logits) > 0.1 and not ran


def test_a_learned_position_bias_keeps_its_gradient(place):
    model = tiny_model("t5", "eager", None, feed_forward_proj="gelu").to(place)
    plain, tokens = copy.deepcopy(model), torch.arange(3, 12, device=place)[None]
    accelerate(model, only="attention")
    for each in (model, plain):
        each(tokens, decoder_input_ids=tokens)[0][..., 0].float().sum().backward()
    name = "decoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    assert error(model.get_parameter(name).grad, plain.get_parameter(name).grad) <= 2e-2


@pytest.mark.parametrize(
    ("name", "backend"), [("gpt_oss", "rocke"), ("qwen3_next", "inductor"), ("resnet", "rocke")]
)
@torch.no_grad()
def test_an_accelerated_model_compiles_to_one_graph(place, ran, name, backend):
    model = unrouted(name, torch.float16, place)
    inputs = sample_inputs(name, torch.float16, place, padding="right")
    inputs |= {} if name == "resnet" else {"use_cache": False}
    wanted = model(**inputs).logits[:, :9]
    how = {"backend": backend}
    if place.type == "cpu":  # Inductor takes minutes to build for it
        how = (
            how | {"options": {"rest": "eager"}} if backend == "rocke" else {"backend": "aot_eager"}
        )
    model = accelerate(model)
    assert (
        error(torch.compile(model, fullgraph=True, **how)(**inputs).logits[:, :9], wanted) <= 1e-2
    )
    assert ran["conv2d" if name == "resnet" else "fused_moe"]
    assert ran["gated_delta_rule"] == (name == "qwen3_next")


def test_an_adapter_on_frozen_experts_gets_its_gradient(place):
    class Scaled(torch.nn.Module):
        factor = torch.ones((), device=place, requires_grad=True)

        def forward(self, weight):
            return weight * self.factor

    model = build("qwen3_moe", torch.float16, place, num_hidden_layers=1).requires_grad_(False)
    accelerate(model, only="experts")
    experts = model.model.layers[0].mlp.experts
    torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", Scaled())
    model(**sample_inputs("qwen3_moe", device=place)).logits.float().square().sum().backward()
    assert Scaled.factor.grad.abs() > 0
