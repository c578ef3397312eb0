"""Whole models through vLLM's engine, against Transformers."""

import ipaddress

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers")

from helpers.served import generate, random_prompts, steps, worst_error  # noqa: E402
from helpers.tiny_models import LAYERS, build, tiny_model  # noqa: E402

# Of a log-probability in float16: a few dozen roundings of 2^-11, on logits of up to about 8.
TOLERANCE = 0.03
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EVERY_LAYER = {"gemm", "rms_norm", "write_kv", "paged_attention"}


def queries(calls):
    """For each call of attention, the new tokens of each of its sequences."""
    return [each["cu_seqlens_q"].diff().tolist() for each in calls["paged_attention"]]


def mixes_prefill_with_decode(calls):
    return any(1 in counts and max(counts) > 1 for counts in queries(calls))


def test_smollm2_generates_the_greedy_tokens_of_transformers(engine, calls):
    texts = [
        "The capital of France is",
        "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday. January, February, March,",
        "1, 2, 3,",
    ]
    prompts = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(texts)["input_ids"]
    with engine(SMOLLM2, max_num_seqs=2, kv_cache_memory_bytes=1 << 24) as llm:
        results = generate(llm, prompts, tokens=4)

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    clear = [
        (token, wanted.argmax().item())
        for token, _, wanted in steps(results, model)
        if -wanted.topk(2).values.diff() > 0.5  # bfloat16 holds such logits to about 0.125
    ]
    assert len(clear) >= 8
    assert [ours for ours, _ in clear] == [theirs for _, theirs in clear]

    assert mixes_prefill_with_decode(calls) and max(map(len, prompts)) > 16
    layers = model.config.num_hidden_layers
    passes = len(calls["paged_attention"]) // layers
    assert sum(map(sum, queries(calls))) == layers * sum(len(each) + 3 for each in prompts)
    assert {op: len(each) / passes for op, each in calls.items()} == {
        "paged_attention": layers,
        "write_kv": layers,
        "elementwise": layers,
        "rms_norm": 2 * layers + 1,
        "gemm": 4 * layers + 1,
    }


def gemma2():
    return tiny_model("gemma2", "eager", attn_logit_softcapping=0.5, query_pre_attn_scalar=1)


@pytest.mark.parametrize(
    ("make", "op", "argument"),
    [
        (lambda: build("qwen3_moe", num_experts_per_tok=3), "fused_moe", "topk_ids"),
        (lambda: build("gemma3"), "paged_attention", "window"),
        (lambda: build("gpt_oss", num_experts_per_tok=4), "paged_attention", "sinks"),
        (gemma2, "paged_attention", "softcap"),
        (lambda: tiny_model("bloom", "eager"), "paged_attention", "alibi_slopes"),
    ],
    ids=["experts", "window", "sinks", "softcap", "alibi"],
)
def test_a_tiny_model_matches(engine, calls, make, op, argument):
    model = make()
    dtype = "bfloat16" if "gemma" in model.config.model_type else "float16"  # as vLLM insists
    with engine(model, dtype=dtype) as llm:
        results = generate(llm, random_prompts())
    assert worst_error(results, model) < TOLERANCE * (4 if dtype == "bfloat16" else 1)
    assert any(argument in each for each in calls[op]) and mixes_prefill_with_decode(calls)


def test_a_cached_prefix_is_read_and_not_computed_again(engine, calls, log):
    import psutil

    model, (prompt,) = build("llama"), random_prompts([40])
    with engine(model, dtype="float16", enable_prefix_caching=True) as llm:
        generate(llm, [prompt])
        calls.clear()
        results = generate(llm, [prompt[:35] + [7, 8]])
        sockets = psutil.Process().net_connections()  # one may be left from fetching a model
        addresses = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert results[0].num_cached_tokens == 32 and queries(calls)[0] == [5]
    assert worst_error(results, model) < TOLERANCE
    assert worst_error(results, build("llama", rms_norm_eps=0.1)) > TOLERANCE

    assert all(ipaddress.ip_address(each).is_loopback for each in addresses)
    taken = ["decoder attention", "unquantised linear layers", "RMS norms"]
    assert calls["elementwise"]  # vLLM makes one gate for the process, which logs only then
    assert {f"rocke takes {what}." for what in taken} <= set(log)
    assert log[0].startswith("rocke is on for: linear, quantized, norm, activation, experts.")


@pytest.mark.parametrize(
    ("kind", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_an_fp8_cache_uses_the_layers_scales(engine, calls, kind, dtype):
    def set_scales(served):
        for layer in served.model.layers:
            layer.self_attn.attn._k_scale.fill_(0.05)
            layer.self_attn.attn._v_scale.fill_(0.02)

    model = build("llama")
    with engine(model, dtype="float16", kv_cache_dtype=kind) as llm:
        llm.apply_model(set_scales)
        results = generate(llm, random_prompts())
    assert worst_error(results, model) < 0.5  # keys and values keep 3 or 4 bits
    for each in (calls["write_kv"][0], calls["paged_attention"][0]):
        assert each["k_cache"].dtype == dtype and each["v_scale"].item() == pytest.approx(0.02)


def test_layers_that_share_a_cache_write_it_once(engine, calls):
    kinds = ["sliding_attention", "full_attention"] * 2
    config = transformers.Gemma4TextConfig(
        vocab_size=256, hidden_size=64, intermediate_size=96, num_hidden_layers=4, head_dim=32,
        global_head_dim=32, num_attention_heads=4, num_key_value_heads=2, layer_types=kinds,
        sliding_window=8, num_kv_shared_layers=2, hidden_size_per_layer_input=16,
        vocab_size_per_layer_input=256, initializer_range=0.1,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.Gemma4ForCausalLM(config).eval()
    with engine(model, dtype="float16") as llm:
        results = generate(llm, random_prompts())
    assert worst_error(results, model) < TOLERANCE
    assert len(calls["paged_attention"]) == 2 * len(calls["write_kv"]) > 0


def test_an_encoder_matches(engine, calls):
    model, prompts = build("bert").bert, random_prompts()
    model.pooler = type(model)(model.config).pooler
    options = {"runner": "pooling", "max_num_batched_tokens": 128, "dtype": "float16"}
    with engine(model, tokenizer=SMOLLM2, skip_tokenizer_init=False, **options) as llm:
        results = llm.embed([{"prompt_token_ids": each} for each in prompts], use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        first = model(torch.tensor([prompt])).last_hidden_state[0, 0].detach()
        given = torch.tensor(result.outputs.embedding)
        torch.testing.assert_close(given, first / first.norm(), atol=2e-3, rtol=0)
    assert len(calls["attention"]) >= LAYERS and "write_kv" not in calls


def test_a_request_has_the_same_bits_in_any_batch(engine, calls, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    prompts = random_prompts()
    with engine(build("qwen3_moe"), enable_prefix_caching=False) as llm:
        together, alone = generate(llm, prompts)[1], generate(llm, prompts[1:2])[0]
    assert together.outputs[0].logprobs == alone.outputs[0].logprobs
    for op in ("gemm", "rms_norm", "paged_attention", "fused_moe"):
        assert calls[op] and all(each["batch_invariant"] for each in calls[op])


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_the_layers_trace_under_vllms_compiler(engine, calls, name):
    from vllm.compilation.counter import compilation_counter

    model, before = build(name), compilation_counter.num_piecewise_graphs_seen
    backend = "inductor" if name == "llama" else "eager"
    compilation = {"mode": 3, "backend": backend, "custom_ops": ["none"], "compile_sizes": []}
    compilation["pass_config"] = {"fuse_norm_quant": False}  # vLLM has that pass only for GPUs
    with engine(model, dtype="float16", enforce_eager=False, compilation_config=compilation) as llm:
        results = generate(llm, random_prompts())
    assert worst_error(results, model) < TOLERANCE
    assert compilation_counter.num_piecewise_graphs_seen > before
    assert EVERY_LAYER | {"elementwise" if name == "llama" else "fused_moe"} == calls.keys()


def test_latent_attention_is_refused_by_name(engine):
    with pytest.raises(ValueError, match="MLA not supported"), engine(build("deepseek_v3")):
        pass
