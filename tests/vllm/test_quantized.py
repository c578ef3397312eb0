"""Quantised checkpoints through vLLM's loaders, against the same weights in float32."""

import contextlib

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
pytest.importorskip("transformers")

from safetensors.torch import save_file  # noqa: E402

from helpers.served import generate, random_prompts, worst_error  # noqa: E402
from helpers.tiny_models import build  # noqa: E402

ROUTER = "model.layers.0.mlp.gate"
ROUTER_STAYS = {"ignored_layers": [ROUTER]}
GROUP, FP8 = 64, torch.float8_e4m3fn
FP8_TOLERANCE = 0.35  # the activations are rounded too. A bias that is lost gives over 1.


def words(codes, order=range(8)):
    return (codes.unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def nibbles(weight, centred):
    """Codes [N, K], with scales and zero points [N, groups]. The weight takes their values."""
    groups = weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / 7).half()
    zeros = torch.full(scales.shape, 8) if centred else torch.randint(6, 11, scales.shape)
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15).long()
    groups.copy_((codes - zeros[..., None]) * scales[..., None].float())
    return codes.flatten(1), scales, zeros


def gptq(weight):
    codes, scales, zeros = nibbles(weight, centred=True)
    return {"qweight": words(codes).T, "scales": scales.T, "qzeros": words(zeros.T - 1)}


def awq(weight):
    (codes, scales, zeros), order = nibbles(weight, centred=False), (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(codes.T, order), "scales": scales.T, "qzeros": words(zeros.T, order)}


def compressed(weight):
    codes, scales, zeros = nibbles(weight, centred=False)
    return {
        "weight_packed": words(codes), "weight_scale": scales,
        "weight_zero_point": words(zeros.T).T, "weight_shape": torch.tensor(weight.shape),
    }  # fmt: skip


def fp8(weight, scales, block):
    factors = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    codes = (weight / factors).to(FP8)
    weight.copy_(codes.float() * factors)
    return codes


def fp8_by_tensor(weight):
    scale = torch.full((1, 1), 0.003)
    codes = fp8(weight, scale, weight.shape)
    return {"weight": codes, "weight_scale": scale[0], "input_scale": torch.tensor([0.05])}


def fp8_by_column(weight):
    scales = 0.003 + torch.rand(len(weight), 1) / 100
    return {"weight": fp8(weight, scales, (1, weight.shape[1])), "weight_scale": scales}


def fp8_by_block(weight):
    scales = 0.003 + torch.rand(weight.shape[0] // 128, weight.shape[1] // 128) / 100
    return {"weight": fp8(weight, scales, (128, 128)), "weight_scale_inv": scales}


def scheme(form, **parts):
    return {
        "quant_method": "compressed-tensors", "format": form, "ignore": ["lm_head", ROUTER],
        "config_groups": {"all": {"targets": ["Linear"], **parts}},
    }  # fmt: skip


INT4 = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": GROUP}
E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
CONFIGS = {
    gptq: {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
    awq: {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True},
    compressed: scheme("pack-quantized", weights=INT4),
    fp8_by_tensor: {"quant_method": "fp8", "activation_scheme": "static", **ROUTER_STAYS},
    fp8_by_column: scheme(
        "float-quantized",
        weights=E4M3 | {"strategy": "channel"},
        input_activations=E4M3 | {"strategy": "token", "dynamic": True},
    ),
    fp8_by_block: {
        "quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
        **ROUTER_STAYS,
    },
}  # fmt: skip


def each_weight(model):
    """As checkpoints name them, with a view for each matrix of each expert."""
    for name, tensor in model.state_dict().items():
        prefix, _, kind = name.rpartition(".")
        if prefix.endswith("experts"):
            parts = ["down"] if kind == "down_proj" else ["gate", "up"]
            for i, expert in enumerate(tensor):
                for part, matrix in zip(parts, expert.chunk(len(parts))):
                    yield f"{prefix}.{i}.{part}_proj.weight", matrix
        else:
            yield name, tensor


def save(model, quantize, folder):
    tensors = {}
    for name, tensor in each_weight(model):
        if name.endswith("_proj.weight"):
            tensors |= {name.removesuffix("weight") + k: v for k, v in quantize(tensor).items()}
        else:
            tensors[name] = tensor
    model.config.architectures = [type(model).__name__]
    model.config.quantization_config = CONFIGS[quantize]
    model.config.save_pretrained(folder)
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("quantize", CONFIGS, ids=lambda function: function.__name__)
def test_a_checkpoint_runs_on_our_kernels(engine, calls, tmp_path, quantize):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    model = build("qwen3", attention_bias=True, **sizes)
    model.model.layers[0].self_attn.o_proj.bias = None  # vLLM's Qwen3 has none there
    save(model, quantize, tmp_path)
    with engine(tmp_path, dtype="float16") as llm:
        results = generate(llm, random_prompts([7, 9]), tokens=3)
    assert worst_error(results, model) < (FP8_TOLERANCE if "fp8" in quantize.__name__ else 0.03)
    assert sum("scale_b" in each for each in calls["gemm"]) == 4 * len(calls["write_kv"]) > 0


@pytest.mark.parametrize("quantize", [fp8_by_column, fp8_by_block], ids=lambda each: each.__name__)
def test_fp8_experts_run_on_our_kernels(engine, calls, tmp_path, quantize):
    model = tiny_mixture()
    save(model, quantize, tmp_path)
    with engine(tmp_path, dtype="float16") as llm:
        results = generate(llm, random_prompts([7, 9]), tokens=3)
    assert worst_error(results, model) < FP8_TOLERANCE
    assert [each["w_down"].dtype for each in calls["fused_moe"]] == [FP8] * len(calls["write_kv"])


def test_experts_that_are_left_are_logged_with_the_reason(engine, log, tmp_path):
    save(tiny_mixture(), fp8_by_tensor, tmp_path)
    # Here vLLM may have no kernel of its own for them.
    with contextlib.suppress(ValueError, NotImplementedError), engine(tmp_path, dtype="float16"):
        pass
    (line,) = (each for each in log if "fp8 experts" in each)
    assert line.startswith("rocke leaves fp8 experts to vLLM: kernel does not support quantization")


def tiny_mixture():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "moe_intermediate_size": 256, "head_dim": 64}
    return build("qwen3_moe", num_experts_per_tok=4, num_hidden_layers=1, **sizes)
