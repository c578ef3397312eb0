"""What `accelerate` leaves as it was, what it reports, and how it is undone."""

import copy
import io
import pickle

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers")

from torch import nn  # noqa: E402

from helpers.autograd import assert_near  # noqa: E402
from helpers.tiny_models import build, error, sample_inputs, tiny_model  # noqa: E402
from rocke.torch import accelerate, restore_layers, swap_layers  # noqa: E402


def fingerprint(model):
    modules = [(type(each), sorted(vars(each))) for each in model.modules()]
    return modules, model.config._attn_implementation, model.config._experts_implementation


@torch.no_grad()
def test_undoing_leaves_no_trace(place, ran):
    model, inputs = build("qwen3_next", device=place), sample_inputs("qwen3_next", device=place)
    wanted, before = model(**inputs).logits, fingerprint(model)
    with accelerate(model):
        twin, during = copy.deepcopy(model), fingerprint(model)
        accelerate(model).undo()
        assert fingerprint(model) == during != before
    restore_layers(twin)
    for each in (model, twin):
        assert fingerprint(each) == before and torch.equal(each(**inputs).logits, wanted)
    assert not ran


def test_an_earlier_swap_outlasts_the_undoing():
    model = build("llama")
    swap_layers(model)
    before = fingerprint(model)
    with accelerate(model) as result:
        assert "lm_head" in result.swapped
    assert fingerprint(model) == before


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
@torch.no_grad()
def test_weights_hooks_copies_and_saved_files_are_unchanged(place, ran, tmp_path, name):
    model, inputs = build(name, device=place), sample_inputs(name, device=place, batch=1, length=4)
    model.save_pretrained(tmp_path / "before")
    addresses = {key: each.data_ptr() for key, each in model.state_dict().items()}
    accelerate(model).save_pretrained(tmp_path / "after")
    assert {key: each.data_ptr() for key, each in model.state_dict().items()} == addresses
    for file in (tmp_path / "before").iterdir():
        assert file.read_bytes() == (tmp_path / "after" / file.name).read_bytes(), file.name

    copies, calls = [copy.deepcopy(model), pickle.load(io.BytesIO(pickle.dumps(model)))], []
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    wanted, once = model(**inputs).logits, ran.copy()
    for parameter in model.parameters():
        parameter.zero_()
    for each in copies:
        ran.clear()
        assert torch.equal(each(**inputs).logits, wanted) and ran == once
    assert calls == [1]


def test_the_result_stands_for_the_model(place):
    original = build("llama", device=place)
    model, inputs = accelerate(original), sample_inputs("llama", device=place)
    assert isinstance(model, transformers.LlamaForCausalLM) and model.config is original.config
    assert torch.equal(model(**inputs).logits, original(**inputs).logits)
    assert model.generate(**inputs, max_new_tokens=1).shape == (2, 13)
    model.note = 3
    assert original.note == 3 and type(copy.deepcopy(model)) is type(original)
    assert accelerate(model).swapped == model.swapped


def test_the_table_accounts_for_every_module():
    model = build("qwen3_next", torch.bfloat16)
    result = accelerate(model)
    rows = [line.split()[:3] for line in str(result).splitlines()]
    ours = {"attention", "experts", "linear", "linear_attention", "norms"}
    assert {row[1] for row in rows if row[0] == "rocke"} == ours
    theirs = {row[1] for row in rows[:-2] if row[0] == "PyTorch"}
    assert theirs == {"activations", "between", "embeddings", "rotary", "routers"}
    missing = dict(model.named_modules()).keys() - result.swapped.keys() - result.kept.keys()
    assert {name.rpartition(".")[2] for name in missing} == {"layers", "act_fn", "conv1d"}


def test_only_the_named_parts_are_taken():
    result = accelerate(build("qwen3_moe"), only="experts")
    assert list(result.swapped) == [f"model.layers.{i}.mlp.experts" for i in (0, 1)]
    assert result.kept["lm_head"] == "only= leaves it out"
    assert result.config._attn_implementation == "sdpa"
    with pytest.raises(ValueError, match="only has 'expert', but the parts are attention, "):
        accelerate(result, only=["expert"])
    with pytest.raises(TypeError, match="takes a torch.nn.Module, not a str"):
        accelerate("gpt2")


@pytest.mark.parametrize("kind", ["bloom", "gpt_neo"])
@torch.no_grad()
def test_a_model_with_its_own_attention_keeps_it_and_says_so(place, kind):
    model, tokens = tiny_model(kind, None).to(place), torch.arange(3, 15, device=place)[None]
    wanted, name = model(tokens).logits, model.config._attn_implementation
    assert "PyTorch  attention" in str(accelerate(model, only="attention"))
    assert model.config._attn_implementation == name and torch.equal(model(tokens).logits, wanted)


@torch.no_grad()
def test_experts_are_known_by_what_they_compute(place, ran):
    model = build("qwen3_moe", torch.float16, place, num_experts_per_tok=4, num_hidden_layers=3)
    first, second, third = (layer.mlp.experts for layer in model.model.layers)

    class Doubled(type(second)):
        def forward(self, *routed):
            return 2 * super().forward(*routed)

    first.act_fn, second.is_transposed, third.__class__ = nn.Tanh(), True, Doubled
    model.set_experts_implementation("eager")
    inputs = sample_inputs("qwen3_moe", device=place)
    wanted, result = model(**inputs).logits, accelerate(model, only="experts")
    assert "probe" in result.kept["model.layers.1.mlp.experts"]
    assert result.kept["model.layers.2.mlp.experts"] == "it has a forward of its own"
    assert error(model(**inputs).logits, wanted) <= 1e-2
    assert ran == {"moe_sort": 1, "grouped_gemm": 2}


def test_a_recurrent_layer_with_another_rule_is_kept(monkeypatch):
    from transformers.models.qwen3_next import modeling_qwen3_next as modeling

    class Other(modeling.Qwen3NextGatedDeltaNet):
        pass

    monkeypatch.setattr(modeling, "l2norm", lambda x, **_: x / x.abs().sum(-1, keepdim=True))
    result = accelerate(Other(build("qwen3_next").config, 0), only="linear_attention")
    assert "its functions are not those that rocke has" in result.kept[""]


def test_a_gated_norm_of_another_form_is_kept():
    class GroupedNorm(nn.RMSNorm):
        def forward(self, x, gate):
            halves = (x * nn.functional.silu(gate)).unflatten(-1, (2, -1))
            return nn.functional.rms_norm(halves, [4], eps=self.eps).flatten(-2) * self.weight

    assert "no gated norm that rocke has" in accelerate(GroupedNorm(8, 1e-6)).kept[""]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(8, 8, 3, padding="same", dilation=2, groups=8), (2, 8, 9)),
        (lambda: nn.Conv2d(4, 8, 3, 2, 1, padding_mode="reflect"), (4, 7, 7)),
        (lambda: nn.Conv2d(4, 8, 1).to(memory_format=torch.channels_last), (2, 4, 5, 5)),
        (lambda: nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last), (2, 4, 5, 5)),
        (lambda: nn.Conv3d(3, 8, 2, 2, bias=False), (1, 3, 4, 4, 4)),
    ],
)
def test_a_convolution_keeps_pytorchs_layout(place, ran, layer, shape):
    layer, x = layer().to(place, torch.float16), torch.randn(shape).to(place, torch.float16)
    wanted = layer(x)
    accelerate(layer)
    assert_near(layer(x), wanted.float())
    assert layer(x).stride() == wanted.stride() and ran.total() == 2


def test_the_table_says_when_a_layer_has_another_type_than_the_model():
    model = build("llama", torch.float16)
    model.model.norm.float()
    assert "rms_norm for float32 input, and PyTorch for any other" in str(accelerate(model))
