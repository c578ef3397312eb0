"""Tiny models of Transformers with random weights.

`tiny_model` shrinks any architecture by rule. `build` and `sample_inputs` give one of `NAMES`,
whose sizes are chosen by hand so that every feature of the real model counts.
"""

import copy
import inspect

import torch
import transformers

VOCABULARY = 128
LAYERS = 2
# Of the largest logit. Rounding to float16 in every layer gives about 0.002, and 0.01 in Gemma 4,
# whose scores are not scaled.
TOLERANCE = 32 * torch.finfo(torch.float16).eps

# Each number, and the names under which configurations hold it. Every token goes to all experts,
# so that rounding cannot change its route. Windows and selections are shorter than a prompt.
_SIZES = {
    VOCABULARY: """vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input
        encoder_hash_byte_group_vocab ngram_vocab_size_base pronunciation_vocab_size
        shape_vocab_size max_position_embeddings n_positions max_seq_len""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim
        intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size
        decoder_ffn_dim encoder_ffn_dim d_ff dff d_inner dim_ff feed_forward_size lru_width
        first_dense_intermediate_size mlp_only_intermediate_size backbone_hidden_size
        input_embedding_size output_embedding_size attention_hidden_size ple_embed_dim embed_dim
        """,
    32: """head_dim d_kv d_head dim_head kv_channels attention_head_size swa_head_dim
        global_head_dim v_head_dim qk_head_dim index_head_dim indexer_head_dim
        query_pre_attn_scalar moe_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        shared_expert_intermediate_size shared_experts_intermediate_size q_lora_rank kv_lora_rank
        o_lora_rank moe_shared_expert_intermediate_size mamba_d_head mamba_head_dim""",
    16: """qk_nope_head_dim qk_rope_head_dim rotary_dim linear_head_dim linear_key_head_dim
        linear_value_head_dim hidden_size_per_layer_input hc_lowrank state_size ssm_state_size
        mamba_d_state chunk_size mamba_chunk_size router_hidden_size""",
    8: """sliding_window sliding_window_size attention_window_size attention_chunk_size window_size
        local_attention index_topk indexer_budget""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok
        num_experts_per_token moe_k moe_topk moe_top_k mamba_n_heads mamba_num_heads
        index_block_size split_ngram_parts""",
    2: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads index_n_heads index_num_heads indexer_n_heads index_topk_blocks
        linear_num_heads linear_num_key_heads linear_num_value_heads o_groups
        n_layer n_layers num_layers decoder_layers encoder_layers depth
        num_decoder_layers num_encoder_layers num_blocks num_layers_per_stack""",
    1: """num_key_value_heads swa_num_key_value_heads n_group topk_group n_groups num_expert_group
        first_k_dense_replace num_dense_layers num_codebooks""",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_FIXED = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True}
_FIXED |= {"decoder_start_token_id": 1, "forced_eos_token_id": None, "begin_suppress_tokens": None}
_PER_LAYER = ("layer_types", "mlp_layer_types", "layers_block_type", "indexer_types")

_SLIDING, _FULL = "sliding_attention", "full_attention"
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4}
_SHARED_CACHE = {
    "num_hidden_layers": 4,
    "layer_types": [_SLIDING, _FULL] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
}
_QWEN_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
# A choice of keys can flip on a rounding, so a layer that chooses comes before any attention.
_ONE_LAYER = {"num_hidden_layers": 1}

# What the rules above do not reach, by model type.
_SPECIAL = {
    "axk2": _ONE_LAYER,
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"num_hidden_layers": 2},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "codegen": {"n_head": 4},
    "cohere_compass_text": {"rope_parameters": {_FULL: _ROTARY | {"mrope_section": [6, 6, 4]}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 1, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_top_k": 4},
    },
    "deepseek_v2": _EXPERTS,
    "deepseek_v32": _ONE_LAYER,
    "deepseek_v4": {
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
    },
    "diffllama": {"num_key_value_heads": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "dots1": _EXPERTS | {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "dots3_note_text": {
        "layer_types": ["indexed_attention", _SLIDING],
        "per_layer_config": {1: {"head_dim": 32}},
    },
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": _SHARED_CACHE | {"intermediate_size": 64},
    "gemma4_text": _SHARED_CACHE,
    "gemma4_unified_text": _SHARED_CACHE,
    "glm_moe_dsa": _ONE_LAYER,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hrm_text": {"num_layers_per_stack": None, "H_cycles": 1, "L_cycles": 1},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "hy_v4": _ONE_LAYER,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "layer_types": ["indexed_attention", _SLIDING],
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", _FULL]},
    "mamba2": {"num_heads": 4},
    "minimax_m3_vl_text": {
        "layer_types": None,
        "sparse_attention_config": {"sparse_attention_freq": [1, 0]},
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    "ministral": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 1},
    "qwen4_exp_text": _QWEN_INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "attn_layers": ["local", "local"],
        "axial_pos_embds": False,
        "local_attn_chunk_length": 4,
    },
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 64,
    },
    "zaya": {"num_experts_per_tok": 1, "num_experts": 2},
}


def tiny_config(kind, **changes):
    """`changes` go to the configuration's text part."""
    config = transformers.CONFIG_MAPPING[kind]
    if kind.startswith("musicgen"):  # its causal model is the decoder alone
        config = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config].config_class
    if kind.endswith("_assistant"):  # it drafts from another model's keys and values
        sizes = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text = tiny_config(kind.replace("assistant", "text"), num_kv_shared_layers=4, **sizes)
        return config(text_config=text, backbone_hidden_size=64)
    return _shrink(config(), changes)


def _shrink(default, changes):
    accepted = inspect.signature(type(default).__init__).parameters
    values = vars(default)
    special = _SPECIAL.get(default.model_type, {})
    kinds = {name: list(dict.fromkeys(values[name])) for name in _PER_LAYER if values.get(name)}
    layers = special.get("num_hidden_layers", max([LAYERS, *map(len, kinds.values())]))
    given = {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            given[name] = _shrink(value, changes if name == "text_config" else {})
        elif name not in accepted:
            continue
        elif name == "num_hidden_layers":
            given[name] = layers
        elif name in _SIZE_OF and type(value) is int and value > 0:
            given[name] = _SIZE_OF[name]
        elif name in kinds:
            given[name] = (kinds[name] * layers)[:layers]
        elif name in _FIXED and value is not None:
            given[name] = _FIXED[name]
    if "kv_lora_rank" in values and "num_key_value_heads" in given:
        given["num_key_value_heads"] = given["num_attention_heads"]
        if "head_dim" in given:
            given["head_dim"] = _SIZE_OF["qk_rope_head_dim"]
    return type(default)(**given | special | ({} if "text_config" in given else changes))


def tiny_model(kind, implementation, task="CAUSAL_LM", **changes):
    """In float16. Its weights are large enough that attention has a say in the logits."""
    models = getattr(transformers, f"MODEL_FOR_{task}_MAPPING" if task else "MODEL_MAPPING")
    model_class = models[transformers.CONFIG_MAPPING[kind]]

    def make(**how):
        config = tiny_config(kind, **changes)
        text_only = type(config.get_text_config()) is model_class.config_class
        config = config.get_text_config() if text_only else config
        return model_class._from_config(config, experts_implementation="eager", **how)

    with torch.device("meta"):
        size = make(attn_implementation="eager").num_parameters()
    if size > 2e7:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    dtype = torch.float32 if kind == "xlnet" else torch.float16  # it runs in no other
    model = make(attn_implementation=implementation, dtype=dtype)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.data.normal_(std=0.1)
        elif "sink" in name or not parameter.any():
            parameter.data.normal_(std=0.3)
    return model.eval()


_TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96,
    "num_hidden_layers": LAYERS, "num_attention_heads": 4, "max_position_embeddings": 256,
    "pad_token_id": 0,
}  # fmt: skip
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 32, "bos_token_id": 1, "eos_token_id": 2}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_WINDOWED = {"layer_types": [_SLIDING, _FULL], "sliding_window": 8}

# Each model's class, and its configuration.
_MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _DECODER | _ROUTED | {"norm_topk_prob": True}),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 4}),
    "gemma3": ("Gemma3ForCausalLM", _DECODER | _WINDOWED | {"query_pre_attn_scalar": 24}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _DECODER | {
        "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16, "head_dim": 16, "v_head_dim": 32, "first_k_dense_replace": 1,
        "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1,
        "moe_intermediate_size": 32,
    }),
    "gpt_oss": ("GptOssForCausalLM", _DECODER | _WINDOWED | {
        "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64,
        "max_position_embeddings": 131072,
    }),
    "qwen3_next": ("Qwen3NextForCausalLM", _DECODER | _ROUTED | {
        "layer_types": ["linear_attention", _FULL], "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
        "shared_expert_intermediate_size": 32,
    }),
    "bert": ("BertForMaskedLM", _TEXT),
    "vit": ("ViTForImageClassification", {
        "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": LAYERS,
        "num_attention_heads": 2, "image_size": 32, "patch_size": 8, "num_labels": 10,
    }),
    "resnet": ("ResNetForImageClassification", {
        "embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 1], "num_labels": 10,
    }),
}  # fmt: skip
NAMES = tuple(_MODELS)
DECODERS = tuple(name for name in NAMES if _MODELS[name][0].endswith("ForCausalLM"))
ROUTED = ("qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "qwen3_next")


def build(name, dtype=torch.float32, device="cpu", **changes):
    """A seeded model in eval mode, with no weight or statistic at a value that hides a fault.

    `changes` go to its configuration. Every model gives `.logits`. A token goes to two experts, and
    in 16 bits a rounding may change which: `num_experts_per_tok=4` rules that out.
    """
    class_name, settings = _MODELS[name]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**copy.deepcopy(settings | changes))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class._from_config(config, dtype=dtype)
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(_random_like(name, key, tensor))
    return model.to(device).eval()


def _random_like(name, key, tensor):
    noise = torch.randn(tensor.shape)
    if tensor.ndim == 1:  # around the initial value, which is 0 or 1 for a norm's weight
        return (0.3 * noise).exp() if key.endswith("running_var") else tensor + 0.3 * noise
    if key.endswith("bias"):
        return 0.3 * noise
    inputs = tensor.shape[-1] if ".experts." in key else tensor[0].numel()
    # Some of gpt-oss's gates must reach their limit of 7.
    gain = 4 if name == "gpt_oss" and key.endswith("gate_up_proj") else 1
    return gain * noise / inputs**0.5


def sample_inputs(name, dtype=torch.float32, device="cpu", *, batch=2, length=12, padding=None):
    """Seeded keywords for `build(name)`.

    With `padding` "left" or "right" there is an attention_mask, and row i lacks 3 * i tokens.
    """
    random = torch.Generator().manual_seed(1)
    if name in ("vit", "resnet"):
        return {"pixel_values": torch.randn(batch, 3, 32, 32, generator=random).to(device, dtype)}
    inputs = {"input_ids": torch.randint(3, VOCABULARY, (batch, length), generator=random)}
    if padding is not None:
        mask = torch.arange(length) >= (3 * torch.arange(batch) % length)[:, None]
        inputs["attention_mask"] = {"left": mask, "right": mask.flip(1)}[padding].long()
        inputs["input_ids"] *= inputs["attention_mask"]
    return {key: tensor.to(device) for key, tensor in inputs.items()}


def error(given, wanted):
    return ((given.float() - wanted.float()).abs().max() / wanted.abs().max()).item()
