"""The models that rocke.torch.generate runs, and those that it must refuse."""

# ruff: noqa: E402
import numpy as np
import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers", exc_type=ImportError)

from helpers import checkpoints
from helpers.generation import check_greedy, prompts_of
from helpers.tiny_models import DECODERS, build, tiny_model
from rocke.torch import accelerate, generate
from rocke.torch._fusion.memory import is_view
from rocke.torch._fusion.nodes import name_of
from rocke.torch._generate import session

ENDLESS = {"eos_token_id": None}
# A rounding may change which experts a token takes, unless it takes all that it may.
ALL_EXPERTS = {"num_experts_per_tok": 4}


def tiny(name, dtype, place, **changes):
    if name in DECODERS:
        return build(name, dtype, place, **changes)
    return tiny_model(name, "eager", **changes).to(place, dtype)


def check(model, **keywords):
    """The prompts are longer than the windows, and the second is cut between two chunks."""
    prompts = prompts_of(11, 18, 1)
    count = 4 if model.device.type == "cpu" else 24
    result = generate(
        model, prompts, max_new_tokens=count, prefill_chunk_size=16, **ENDLESS, **keywords
    )
    check_greedy(model, prompts, result)


@pytest.mark.parametrize("name", [*DECODERS, "qwen2", "mistral", "gemma2", "phi3", "gpt2"])
def test_a_tiny_model_gives_its_own_greedy_tokens(name, place):
    routes = name in ("qwen3_moe", "mixtral", "gpt_oss", "qwen3_next", "deepseek_v3")
    check(tiny(name, torch.float16, place, **ALL_EXPERTS if routes else {}))


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next"])
def test_experts_and_linear_attention_run_in_float32(name, place):
    check(tiny(name, torch.float32, place))


def test_an_accelerated_model_runs_and_a_layer_is_five_ops(place):
    model = build("qwen3", torch.bfloat16, place)
    check(accelerate(model))
    program = session._sessions[model].engine.traced.program
    launched = [n for n in program._body if not is_view(n) and n not in program._kept]
    assert sum(name_of(n) not in ("", "getitem") for n in launched) == 1 + 2 * 5 + 1
    assert not program._looked_up
    assert all(n.kwargs["constant_b"] for n in launched if name_of(n) == "rocke.gemm")


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_frequencies_that_follow_the_length_change_at_the_same_step(kind, place):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 8.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 16, "long_factor": [6.0] * 16}
        rope["original_max_position_embeddings"] = 8
    sizes = {"max_position_embeddings": 8 if kind == "dynamic" else 64, "num_hidden_layers": 1}
    model = build("qwen3", torch.float32, place, rope_parameters=rope, **sizes)
    ids = torch.tensor(prompts_of(6, 6, 6), device=place)
    given = generate(model, ids, max_new_tokens=8, **ENDLESS)
    assert torch.equal(generate(model, ids, max_new_tokens=3, **ENDLESS), given[:, :9])
    assert torch.equal(given, model.generate(ids, max_new_tokens=8, **ENDLESS))


def test_phi3_reads_its_sequences_again_when_they_outgrow_its_short_frequencies(place):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [6.0] * 16}
    changes = {"rope_parameters": rope, "original_max_position_embeddings": 8}
    model = tiny("phi3", torch.float32, place, **changes)
    wanted = ids = torch.tensor(prompts_of(6, 6), device=place)
    for _ in range(6):
        logits = model(wanted, use_cache=False).logits
        wanted = torch.cat([wanted, logits[:, -1:].argmax(-1)], 1)
    assert torch.equal(generate(model, ids, max_new_tokens=6, **ENDLESS), wanted)


def test_smollm2_gives_the_greedy_tokens_of_transformers(place):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"needs {name}")
    ids = tokenizer("One, two, three", return_tensors="pt").input_ids
    result = generate(model.to(place), ids, max_new_tokens=2 if place.type == "cpu" else 40)
    check_greedy(model, ids.tolist(), result)
    assert tokenizer.decode(result[0]).startswith("One, two, three, four")


class Gptq(torch.nn.Module):
    def __init__(self, like):
        super().__init__()
        tensors, weight = checkpoints.gptq(np.random.default_rng(0), like.weight.T.shape)
        for name, tensor in tensors.items():
            self.register_buffer(name, torch.from_numpy(np.ascontiguousarray(tensor)))
        self.meaning = weight

    def forward(self, x):
        return (x.double() @ torch.from_numpy(self.meaning).to(x.device)).to(x.dtype)


def test_packed_weights_are_put_back_unless_the_model_was_accelerated(place):
    model = build("llama", torch.float16, num_hidden_layers=1, intermediate_size=128)
    mlp, prompts = model.model.layers[0].mlp, prompts_of(5)
    mlp.down_proj = layer = Gptq(mlp.down_proj)
    model.to(place)
    codes = layer.qweight.clone()
    with pytest.warns(UserWarning, match="repacks"):
        result = generate(model, prompts, max_new_tokens=3, **ENDLESS)
    assert type(layer) is Gptq and torch.equal(layer.qweight, codes)
    check_greedy(model, prompts, result)
    assert torch.equal(generate(accelerate(model), prompts, max_new_tokens=3, **ENDLESS), result)


def hooked(place, hook):
    model = build("llama", torch.float16, place, num_hidden_layers=1)
    model.model.norm.register_forward_hook(lambda module, inputs, output: hook(output))
    return model


@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        (lambda x: x.cumsum(1), "mixes tokens.*cumsum"),
        (lambda x: x + x.roll(1, 1), "mixes tokens.*roll"),
        (lambda x: x - x.mean(1, keepdim=True), "mixes tokens.*mean"),
        (lambda x: x / x.shape[1], "computes with the number of tokens"),
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's values on the host"),
        (torch.nn.functional.dropout, "draws random numbers"),
    ],
)
def test_what_packing_or_capture_would_change_is_refused(hook, reason, place):
    with pytest.raises(NotImplementedError, match=f"cannot run LlamaForCausalLM: it {reason}"):
        generate(hooked(place, hook), [[5]])


def test_other_attention_is_refused(place):
    with pytest.raises(NotImplementedError, match="may be bidirectional"):
        generate(build("gemma3", device=place, use_bidirectional_attention=True), [[5]])
    with pytest.raises(NotImplementedError, match="cannot run BloomForCausalLM"):
        generate(tiny("bloom", torch.float16, place), [[5]])
    with pytest.raises(TypeError, match="causal language model"):
        generate(torch.nn.Linear(2, 2), [[5]])


def test_a_call_may_not_outgrow_chunks_or_learned_positions(place):
    with pytest.raises(NotImplementedError, match="only its first 8 tokens"):
        generate(tiny("llama4_text", torch.float16, place), [[5]], max_new_tokens=9)
    with pytest.raises(NotImplementedError, match="only its first 8 tokens"):
        generate(build("llama", device=place, sliding_window=8), [[5]], max_new_tokens=9)
    with pytest.raises(ValueError, match="need 129 positions; GPT2LMHeadModel has 128"):
        generate(tiny("gpt2", torch.float16, place), [[5]], max_new_tokens=129)
