"""Quantised layers are told by their tensors, checked by their own forward, and never copied."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers")

from torch import nn  # noqa: E402
from transformers.integrations import finegrained_fp8, mxfp4  # noqa: E402

from helpers import checkpoints  # noqa: E402
from helpers.autograd import assert_near, randn  # noqa: E402
from helpers.tiny_models import build, error, sample_inputs  # noqa: E402
from rocke.torch import accelerate  # noqa: E402

K, N = 128, 32


class Packed(nn.Module):
    """A library's layer: its tensors, and a forward that multiplies by what they stand for."""

    def __init__(self, tensors, weight):
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, torch.from_numpy(np.ascontiguousarray(tensor)))
        self.bias, self.meaning = nn.Parameter(torch.randn(N).half()), weight

    def forward(self, x):
        return (x.double() @ torch.from_numpy(self.meaning).to(x.device) + self.bias).to(x.dtype)


def compressed(random, symmetric, **how):
    given, weight = checkpoints.gptq(random, (K, N), version=2, symmetric=symmetric, **how)
    tensors = {"weight_packed": given["qweight"].T, "weight_scale": given["scales"].T}
    tensors["weight_shape"] = np.int64([N, K])
    if not symmetric:
        tensors |= {"weight_zero_point": given["qzeros"].T, "weight_g_idx": given["g_idx"]}
    return tensors, weight


def borrowing(random):
    tensors, weight = checkpoints.gptq(random, (K, N), version=2)
    lowered = tensors["qzeros"].view(np.uint32) - np.uint32(0x11111111)
    return tensors | {"qzeros": lowered.view(np.int32)}, weight


FORMATS = {
    "gptq": lambda random: checkpoints.gptq(random, (K, N)),
    "gptq_v2": lambda random: checkpoints.gptq(random, (K, N), version=2, reordered=True),
    "gptq_symmetric": lambda random: checkpoints.gptq(random, (K, N), symmetric=True),
    "gptq_borrowing": borrowing,
    "gptq8_v2": lambda random: checkpoints.gptq(random, (K, N), bits=8, version=2),
    "awq": lambda random: checkpoints.awq(random, (K, N)),
    "compressed": lambda random: compressed(random, True),
    "compressed_reordered": lambda random: compressed(random, False, reordered=True),
    "compressed8": lambda random: compressed(random, True, bits=8),
}


def packed(kind, place, seed=0):
    return Packed(*FORMATS[kind](np.random.default_rng(seed))).to(place)


def assert_equal_states(model, state):
    assert model.state_dict().keys() == state.keys()
    assert all(torch.equal(each, state[key]) for key, each in model.state_dict().items())


def size_of(model):
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("kind", FORMATS)
@torch.no_grad()
def test_packed_integers_are_repacked_in_place_and_given_back(place, ran, kind):
    layer, x = packed(kind, place), randn(place, 2, 3, K)
    wanted, state, size = layer(x.float()), copy.deepcopy(layer.state_dict()), size_of(layer)
    with accelerate(layer):
        assert_near(copy.deepcopy(layer)(x), wanted, roundings=4)
        assert_equal_states(layer, state)
        assert ran == {"gemm": 1} and size_of(layer) - size < K * N / 2 / 2
    assert_equal_states(layer, state)
    assert type(layer) is Packed and size_of(layer) == size


@torch.no_grad()
def test_a_repacked_layer_loads_a_state_dict(place):
    layer, other, x = packed("gptq_v2", place), packed("gptq_v2", place, 1), randn(place, 3, K)
    accelerate(layer).load_state_dict(other.state_dict())
    assert_near(layer(x), other(x.float()), roundings=4)
    assert_equal_states(layer, other.state_dict())


def test_gradients_pass_through_a_repacked_layer(place):
    layer, x = packed("awq", place), randn(place, 3, K).requires_grad_()
    wanted = torch.autograd.grad(layer(x).square().sum(), (x, layer.bias))
    given = torch.autograd.grad(accelerate(layer)(x).square().sum(), (x, layer.bias))
    assert all(error(ours, theirs) < 4e-3 for ours, theirs in zip(given, wanted))


def test_a_layer_that_means_something_else_by_its_tensors_is_kept(place):
    shuffled, broken, narrow = (packed("gptq", place) for _ in range(3))
    shuffled.meaning, broken.meaning = np.roll(shuffled.meaning, 1, 0), None
    narrow.qzeros = narrow.qzeros[:, :3]
    reasons = accelerate(nn.Sequential(shuffled, broken, narrow)).kept
    assert "layout that rocke does not know" in reasons["0"]
    assert "its own forward does not run" in reasons["1"]
    assert "must pack 32 columns of 4 or 8 bits" in reasons["2"]


@pytest.mark.parametrize("block", [(128, 128), (32, 32)])
@torch.no_grad()
def test_fine_grained_fp8_is_read_where_it_is(place, ran, block):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    plain = build("qwen3_moe", torch.float16, num_experts_per_tok=4, **sizes)
    settings = transformers.FineGrainedFP8Config(weight_block_size=block)
    model = finegrained_fp8.replace_with_fp8_linear(copy.deepcopy(plain), ["lm_head"], settings)
    state = plain.state_dict()
    for key, empty in model.state_dict().items():
        if key.endswith("_scale_inv"):
            name, scale = (
                key.removesuffix("_scale_inv"),
                2 ** -torch.randint(4, 9, empty.shape).float(),
            )
            factors = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            factors = factors[..., : state[name].shape[-2], : state[name].shape[-1]]
            codes = (state[name] / factors).to(torch.float8_e4m3fn)
            state[name].copy_(codes.float() * factors)
            state |= {name: codes, key: scale}
    model.load_state_dict(state, assign=True)
    inputs, size = sample_inputs("qwen3_moe", device=place), size_of(model)
    wanted = copy.deepcopy(plain).float().to(place)(**inputs).logits
    assert str(accelerate(model.to(place))).count("on float8_e4m3fn weights") == 1
    assert error(model(**inputs).logits, wanted) <= 1e-2
    assert (ran["gemm"], ran["fused_moe"], size_of(model)) == (5, 1, size)


class Plain:
    """A layout of Triton's kernels."""

    def swizzle_data(self, data):
        return data

    unswizzle_data = swizzle_data


class Reordered:
    def swizzle_data(self, data):
        return data.flip(-1).contiguous()

    unswizzle_data = swizzle_data


def wrapped(tensor, layout):
    return SimpleNamespace(storage=SimpleNamespace(data=layout.swizzle_data(tensor), layout=layout))


def gpt_oss_in_mxfp4(place):
    """The block with its weights widened, and the checkpoint's tensors."""
    model = build("gpt_oss", torch.bfloat16, place, num_experts_per_tok=4)
    block, tensors = model.model.layers[0].mlp, {}
    for name in ("gate_up_proj", "down_proj"):
        weight = getattr(block.experts, name)
        given, meaning = checkpoints.mxfp4(np.random.default_rng(0), weight.shape)
        weight.data.copy_(torch.from_numpy(meaning.copy()) / 4)
        given["scales"] -= 2
        tensors |= {
            f"{name}_{key}": torch.from_numpy(each).to(place) for key, each in given.items()
        }
    return block, tensors


class BlockExperts(nn.Module):
    def __init__(self, tensors, wide, alpha):
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        self.gate_up_proj_bias, self.down_proj_bias = wide.gate_up_proj_bias, wide.down_proj_bias
        self.alpha, self.limit, self.wide = alpha, 7.0, [wide]

    def forward(self, x, ids, weights):
        return self.wide[0](x, ids, weights)


@torch.no_grad()
def test_mxfp4_blocks_go_to_fused_moe_if_the_probe_agrees(place, ran):
    block, tensors = gpt_oss_in_mxfp4(place)
    x = randn(place, 1, 5, 64, dtype=torch.bfloat16)
    wanted, wide = copy.deepcopy(block).float()(x.float())[0], block.experts
    assert "a probe shows" in accelerate(BlockExperts(tensors, wide, alpha=0.2)).kept[""]
    block.experts = BlockExperts(tensors, wide, alpha=1.702)
    accelerate(block)
    ran.clear()
    assert error(block(x)[0], wanted) <= 3e-2 and ran == {"fused_moe": 1}


@torch.no_grad()
def test_mxfp4_that_transformers_wrapped_is_put_in_order_and_back(place, ran):
    block, tensors = gpt_oss_in_mxfp4(place)
    x = randn(place, 1, 5, 64, dtype=torch.bfloat16)
    wanted, wide = copy.deepcopy(block).float()(x.float())[0], copy.deepcopy(block)
    experts = mxfp4.Mxfp4GptOssExperts(block.experts.config)
    for name in ("gate_up_proj", "down_proj"):
        del experts._parameters[name]
        scales = wrapped(tensors[f"{name}_scales"].mT, Plain())
        setattr(experts, name, wrapped(tensors[f"{name}_blocks"].flatten(2).mT, Reordered()))
        setattr(experts, f"{name}_precision_config", SimpleNamespace(weight_scale=scales))
        setattr(experts, f"{name}_bias", getattr(block.experts, f"{name}_bias"))

    def past_the_experts(hidden):
        return wide(hidden)

    past_the_experts.__module__ = mxfp4.__name__
    block.experts, block.forward = experts, past_the_experts
    before = experts.down_proj.storage.data.clone()
    with accelerate(block):
        ran.clear()
        assert error(block(x)[0], wanted) <= 3e-2 and ran == {"fused_moe": 1}
        assert isinstance(experts.down_proj.storage.layout, Plain)
    assert torch.equal(experts.down_proj.storage.data, before) and block.forward is past_the_experts


@torch.no_grad()
def test_repacked_layers_compile(place, ran):
    model, x = nn.Sequential(packed("gptq_v2", place)), randn(place, 3, K)
    wanted = model(x.float())
    accelerate(model)
    compiled = torch.compile(model, backend="rocke", options={"rest": "eager"}, fullgraph=True)
    assert_near(compiled(x), wanted, roundings=4)
    assert ran["gemm"] == 1
