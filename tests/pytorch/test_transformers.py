"""Small seeded language models of Hugging Face's on rocke's kernels."""

import copy
import runpy
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers")

from helpers.autograd import assert_near  # noqa: E402
from rocke import _invoke  # noqa: E402
from rocke.torch import register_attention, swap_layers  # noqa: E402

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "language_model.py"))
SMALL = {
    "vocab_size": 256,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}


def build(config, place):
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # ones and zeros would hide a weight or bias that was left out
            parameter.data += torch.randn_like(parameter) / 4
    return model.bfloat16().to(place).eval()


def llama(place):
    return build(transformers.LlamaConfig(**EXAMPLE["ARCHITECTURE"] | SMALL), place)


def assert_matches(model, logits, layers):
    """`logits` of a model is as near to float32's on rocke as the example demands."""
    with torch.no_grad():
        exact, theirs = logits(copy.deepcopy(model).float()), logits(model)
        model.set_attn_implementation(register_attention())
        swap = swap_layers(model)
        assert (len(swap.swapped), swap.kept) == (layers, {})
        with mock.patch.object(_invoke, "run_again", wraps=_invoke.run_again) as calls:
            ours = logits(model)
    ran = Counter(call.args[0].name for call in calls.call_args_list)
    steps, rest = divmod(ran.pop("attention"), model.config.num_hidden_layers)
    assert (ran.total(), rest) == (steps * layers, 0)
    assert EXAMPLE["compare"](ours, theirs, exact)


def test_the_examples_architecture_matches_in_prefill_and_decode(device, place):
    tokens = torch.randint(256, (1, 12), device=place)
    assert_matches(llama(place), lambda model: EXAMPLE["logits"](model, tokens, 10), 20)


def test_the_examples_comparison_fails_on_a_larger_error():
    exact = torch.randn(4, 100)
    assert EXAMPLE["compare"](exact + 0.019, exact + 0.01, exact)
    assert not EXAMPLE["compare"](exact + 0.021, exact + 0.01, exact)
    assert not EXAMPLE["compare"](exact * torch.nan, exact + 0.01, exact)
    exact, swapped = torch.tensor([[0.0, 0.03]]), torch.tensor([[0.016, 0.014]])
    assert not EXAMPLE["compare"](swapped, exact + 0.01, exact)


def test_padding_is_hidden(place):
    tokens = torch.randint(256, (2, 10), device=place)
    mask = torch.arange(10, device=place) >= torch.tensor([[0], [4]], device=place)
    assert_matches(llama(place), lambda model: model(tokens, attention_mask=mask).logits[mask], 20)


def test_the_empty_end_of_a_static_cache_is_hidden(place):
    tokens = torch.randint(256, (1, 12), device=place)

    def logits(model):
        step = EXAMPLE["stepper"](model, transformers.StaticCache(model.config, max_cache_len=32))
        return torch.cat([step(part) for part in tokens.split([10, 1, 1], 1)])

    assert_matches(llama(place), logits, 20)


def test_gpt2s_layers_are_swapped(place):
    config = transformers.GPT2Config(
        vocab_size=256, n_embd=96, n_layer=1, n_head=3, bos_token_id=0, eos_token_id=0
    )
    tokens = torch.randint(256, (1, 10), device=place)
    assert_matches(build(config, place), lambda model: model(tokens).logits[0], 8)


def test_gemmas_norm_window_and_softcap_are_followed(place):
    more = {
        "head_dim": 32,
        "sliding_window": 4,
        "attn_logit_softcapping": 0.5,
        "initializer_range": 0.2,
    }
    model = build(transformers.Gemma2Config(**SMALL, **more, attn_implementation="eager"), place)
    tokens = torch.randint(256, (1, 10), device=place)
    assert_matches(model, lambda model: model(tokens).logits[0], 24)


def test_a_swapped_model_compiles_to_one_graph(place, compiled):
    config = transformers.LlamaConfig(**EXAMPLE["ARCHITECTURE"] | SMALL | {"num_hidden_layers": 1})
    tokens = torch.randint(256, (1, 10), device=place)

    def logits(model):
        ours = model.config._attn_implementation == "rocke"
        return (compiled(model) if ours else model)(tokens, use_cache=False).logits[0]

    assert_matches(build(config, place), logits, 11)


def test_sinks_and_position_biases_reach_the_kernel(place):
    attend = transformers.AttentionInterface()[register_attention()]
    q, k, v = torch.randn(3, 1, 2, 10, 32).to(place, torch.bfloat16)
    sinks, bias = torch.randn(2, device=place) + 2, torch.randn(1, 2, 10, 10, device=place)
    causal = torch.ones(1, 1, 10, 10, dtype=torch.bool, device=place).tril()
    additive = torch.zeros_like(bias).masked_fill(~causal, torch.finfo(torch.float32).min)
    scores = q.float() @ k.float().mT / 4 + bias + additive
    weights = torch.cat([scores, sinks.view(1, 2, 1, 1).expand(1, 2, 10, 1)], -1).softmax(-1)
    for mask in (None, causal, additive):
        out, _ = attend(None, q, k, v, mask, scaling=0.25, s_aux=sinks, position_bias=bias)
        assert_near(out, (weights[..., :10] @ v.float()).transpose(1, 2))


def test_dropout_follows_the_seed(place):
    config = transformers.LlamaConfig(
        **SMALL, attention_dropout=0.1, attn_implementation=register_attention()
    )
    model, tokens = build(config, place).train(), torch.arange(8, device=place)[None]
    logits = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        logits.append(model(tokens).logits)
    assert torch.equal(logits[0], logits[1]) and not torch.equal(logits[0], logits[2])


def test_a_decoder_that_relies_on_its_mask_to_be_causal_gets_one(place):
    layers = {
        f"{side}_{key}": 1 for side in ("encoder", "decoder") for key in ("layers", "ffn_dim")
    }
    config = transformers.PegasusXConfig(vocab_size=64, d_model=128, init_std=0.15, **layers)
    model = transformers.PegasusXForConditionalGeneration(config).to(place, torch.half).eval()
    tokens = torch.arange(3, 11, device=place)[None]
    expected = model(tokens, decoder_input_ids=tokens).logits
    model.set_attn_implementation(register_attention())
    assert_near(model(tokens, decoder_input_ids=tokens).logits, expected, roundings=16)


@pytest.mark.parametrize("kind", ["bloom", "xglm"])
def test_a_model_with_its_own_attention_keeps_its_causal_mask(place, kind):
    def logits(implementation):
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(kind, vocab_size=64, **sizes)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation
        )
        return model.to(place).eval()(torch.arange(8, device=place)[None]).logits

    with pytest.warns(UserWarning, match="compute their own attention"):
        assert torch.equal(logits(register_attention()), logits("eager"))
