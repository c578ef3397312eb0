"""Swapping a model's layers."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch import nn  # noqa: E402
from torch.nn.utils import prune  # noqa: E402

from helpers.autograd import assert_near  # noqa: E402
from rocke.torch import _operations, eager_seconds, graph_seconds, restore_layers, swap_layers  # noqa: E402


@pytest.fixture
def model(place):
    layers = [nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 32), nn.RMSNorm(32)]
    return nn.Sequential(*layers).to(place, torch.float16)


@pytest.fixture
def rows(place):
    return lambda count: torch.randn(count, 32).to(place, torch.float16)


@pytest.fixture
def products(monkeypatch):
    """The rows of each product that reaches rocke."""
    seen, invoke = [], _operations.invoke

    def counted(op, arrays, *rest):
        if op.name == "gemm":
            seen.append(len(arrays["a"]))
        return invoke(op, arrays, *rest)

    monkeypatch.setattr(_operations, "invoke", counted)
    return seen


def test_a_swap_keeps_parameters_hooks_and_gradients_and_is_undone(model, rows, products):
    x, hooked = rows(8), []
    exact = copy.deepcopy(model).double()
    before, text, parameters = model(x), repr(model), model.state_dict(keep_vars=True)
    model[0].register_forward_hook(lambda *_: hooked.append(True))
    with swap_layers(model) as swap:
        assert list(swap.swapped) == ["0", "1", "3", "4"] and isinstance(model[0], nn.Linear)
        assert all(each is parameters[name] for name, each in model.named_parameters())
        result = model(x)
        assert (products, hooked) == ([8, 8], [True])
        assert swap_layers(model).kept["0"] == "it is swapped already"
    grad, wanted = rows(8), exact(x.double())
    result.backward(grad)
    wanted.backward(grad.double())
    assert_near(result, wanted, 4)
    for ours, theirs in zip(model.parameters(), exact.parameters()):
        assert_near(ours.grad, theirs.grad, 8)
    products.clear()
    assert torch.equal(model(x), before) and repr(model) == text and not products


def test_a_swapped_model_can_be_copied_pickled_and_compiled(model, rows, compiled):
    swap_layers(model)
    x = rows(8)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(other[0]) is type(model[0]) and other[0].weight is not model[0].weight
        assert torch.equal(other(x), model(x))
    assert_near(compiled(model)(x), model(x), 4)


def test_a_copy_uses_its_own_weights_and_is_restored_apart(model, rows, products):
    x = rows(8)
    with swap_layers(model):
        before, twin = model(x), copy.deepcopy(model)
        twin[4].weight.data *= 2
        assert torch.equal(model(x), before)
    products.clear()
    assert_near(twin(x), 2 * before)
    assert products == [8, 8]
    restore_layers(twin)
    assert list(map(type, twin)) == list(map(type, model))
    assert_near(twin(x), 2 * before, 4)
    assert products == [8, 8]


def test_every_module_whose_weights_stay_on_pytorch_is_listed():
    quantised, rotary = nn.Module(), nn.Module()
    quantised.register_buffer("codes", torch.zeros(8, dtype=torch.int8))
    rotary.register_buffer("angles", torch.zeros(8), persistent=False)
    layers = {
        "conv": nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 1, bias=False)),
        "lstm": nn.LSTM(8, 8),
        "quantised": quantised,
        "attention": nn.MultiheadAttention(8, 2),
    }
    others = {"rotary": rotary, "relu": nn.ReLU(), "embedding": nn.Embedding(8, 8)}
    model = nn.ModuleDict(layers | others | {"head": nn.Linear(8, 8)})
    swap = swap_layers(model)
    assert (list(swap.kept), list(swap.swapped)) == ([*layers, "attention.out_proj"], ["head"])
    assert "Kept lstm: rocke has no form of LSTM." in str(swap)
    fused = swap_layers(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))
    assert "calls none of its layers" in fused.kept[""]


def test_the_default_epsilon_of_rms_norm_is_pytorchs(place, rows):
    layer, x = nn.RMSNorm(32).to(place, torch.float16), rows(8) / 1000
    wanted = layer(x)
    swap_layers(layer)
    assert_near(layer(x), wanted)


def test_layers_that_rocke_cannot_stand_in_for_are_kept_with_a_reason():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class NotRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.eps = nn.Parameter(torch.ones(8)), 1e-6

        def forward(self, x):
            return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)

    layers = {
        "it has a forward of its own": Doubled(8, 8),
        "it normalises over several axes": nn.LayerNorm((8, 8)),
        "it holds torch.float64": nn.Linear(8, 8).double(),
        "it is parametrized": nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    }
    pruned = prune.random_unstructured(nn.Linear(8, 8), "weight", 0.5)
    swap = swap_layers(nn.Sequential(*layers.values(), pruned, NotRMSNorm()))
    assert not swap.swapped
    assert list(swap.kept.values()) == [
        *layers,
        "it is parametrized",
        "it has a forward of its own",
    ]


def test_what_rocke_does_not_take_goes_to_the_layers_own_forward(model, rows, products):
    swap_layers(model)
    assert model[0](input=rows(2)).shape == (2, 64)
    assert model.double()(rows(2).double()).dtype == torch.float64 and not products


def test_each_recorded_shape_is_checked_and_shown(model, rows, place):
    model.append(unused := nn.Identity())
    unused.spare = nn.Linear(4, 4)
    swap = swap_layers(model, lambda: [model(rows(n)) for n in (8, 2, 2)], keep_faster=False)
    first = [(t.input, t.weight, t.calls) for t in swap.trials if t.layers == ["0"]]
    assert first == [("f16[8,32]", "f16[64,32]", 1), ("f16[2,32]", "f16[64,32]", 2)]
    assert len(swap.trials) == 8 and all(0 < trial.error < 1e-3 for trial in swap.trials)
    assert all((trial.seconds is None) == (place.type == "cpu") for trial in swap.trials)
    assert str(swap).count(" rocke\n") == 8
    assert "Kept 5.spare: the example gave it nothing" in str(swap)


@pytest.mark.parametrize("fault", [1.01, float("nan")])
def test_a_layer_with_a_wrong_result_is_kept(model, rows, monkeypatch, fault):
    invoke = _operations.invoke

    def faulty(op, *rest):
        return {"out": invoke(op, *rest)["out"] * (fault if op.name == "gemm" else 1)}

    monkeypatch.setattr(_operations, "invoke", faulty)
    swap = swap_layers(model, lambda: model(rows(8)), keep_faster=False)
    assert swap.kept == dict.fromkeys(["0", "3"], "its error is too large")
    assert list(swap.swapped) == ["1", "4"] and type(model[0]) is nn.Linear


def test_pytorch_keeps_the_shapes_at_which_it_is_faster(model, rows, products, compiled):
    def timer(work):
        """rocke wins at 16 rows, and loses at 1."""
        products.clear()
        work()
        return {16: 1.0, 1: 3.0}[products[0]] if products else 2.0

    layer = model[0]
    swap = swap_layers(layer, lambda: layer(rows(1)), timer=timer)
    assert swap.kept == {"": "PyTorch is faster"} and type(layer) is nn.Linear
    swap = swap_layers(layer, lambda: [layer(rows(n)) for n in (1, 16)], timer=timer)
    assert [line.split()[-1] for line in str(swap).splitlines()[1:3]] == ["PyTorch", "rocke"]
    products.clear()
    for count in (1, 4, 5, 16, 20):
        layer(rows(count))
    assert products == [5, 16, 20]
    traced = compiled(layer, dynamic=True)
    with torch.no_grad():
        for count in (3, 20):
            traced(rows(count))
    assert products == [5, 16, 20, 20]
    swap.undo()
    swap = swap_layers(layer, lambda: layer(rows(1)), timer=timer, keep_faster=False)
    assert swap.trials[0].slower and str(swap).count(" rocke\n") == 1


@pytest.mark.parametrize("timer", [eager_seconds, graph_seconds])
def test_both_timers_time_both_rivals(gpu, model, rows, timer):
    swap = swap_layers(model, lambda: model(rows(8)), timer=timer)
    assert [trial.seconds > 0 and trial.torch_seconds > 0 for trial in swap.trials] == [True] * 4


def test_an_example_that_fails_leaves_the_model_as_it_was(model):
    with pytest.raises(ZeroDivisionError):
        swap_layers(model, lambda: 1 / 0)
    assert type(model[0]) is nn.Linear and not model[0]._forward_pre_hooks
    with pytest.raises(TypeError, match="a function that runs the model"):
        swap_layers(model, torch.zeros(1))


def test_under_autocast_each_layer_gives_the_type_that_it_did(model, rows, place, products):
    model, x = model[:2].float(), rows(8).float()
    with torch.autocast(place.type, torch.float16):
        wanted = model(x)
        swap = swap_layers(model, lambda: model(x), keep_faster=False)
        products.clear()
        result = model(x)
    assert (list(swap.swapped), products, result.dtype) == (["0"], [8], wanted.dtype)
    assert_near(result.half(), wanted, 4)


def test_undoing_keeps_a_parametrization_that_came_later(place):
    model = nn.Sequential(nn.Linear(16, 16)).to(place)
    x = torch.randn(2, 16, device=place)
    expected = model(x)
    with swap_layers(model):
        nn.utils.parametrizations.weight_norm(model[0])
    torch.testing.assert_close(model(x), expected)
    nn.utils.parametrize.remove_parametrizations(model[0], "weight")
    assert type(model[0]) is nn.Linear
