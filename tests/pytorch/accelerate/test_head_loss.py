"""An accelerated language model gets its loss from linear_cross_entropy."""

import copy
import gc
import pickle

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
pytest.importorskip("transformers")

from torch.utils.checkpoint import checkpoint  # noqa: E402

import rocke.torch  # noqa: E402
from helpers.tiny_models import VOCABULARY, tiny_model  # noqa: E402

FUSED = {"linear_cross_entropy_backward": 1}


def pair(place, kind="llama", task="CAUSAL_LM", **changes):
    """A model whose head alone is on rocke, a copy on PyTorch, and inputs with labels."""
    stock = tiny_model(kind, "eager", task, **changes).float().to(place).train()
    model = copy.deepcopy(stock)
    rocke.torch.accelerate(model, only="loss")
    ids = torch.randint(3, VOCABULARY, (2, 5), device=place)
    return model, stock, {"input_ids": ids, "labels": ids.where(ids % 4 > 0, -100)}


def step(model, inputs, loss=lambda outputs: outputs.loss, run=None):
    torch.manual_seed(1)
    total = loss((model if run is None else run)(**inputs))
    return total, torch.autograd.grad(total, list(model.parameters()), allow_unused=True)


def heavy(ran):
    return {name: count for name, count in ran.items() if name != "rescale"}


def assert_close(given, wanted):
    torch.testing.assert_close(given, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "task", "changes"),
    [
        ("gemma2", "CAUSAL_LM", {"final_logit_softcapping": 2.0}),
        ("cohere", "CAUSAL_LM", {}),
        ("granite", "CAUSAL_LM", {"logits_scaling": 4.0}),
        ("mixtral", "CAUSAL_LM", {"output_router_logits": True}),
        ("bart", "SEQ_TO_SEQ_CAUSAL_LM", {}),
        ("bert", "MASKED_LM", {}),
    ],
)
def test_the_loss_and_gradients_are_the_models_own(place, ran, kind, task, changes):
    model, stock, inputs = pair(place, kind, task, **changes)
    assert_close(step(model, inputs), step(stock, inputs))
    assert heavy(ran) == FUSED


def test_the_trainers_arguments_are_honoured(place, ran):
    model, stock, inputs = pair(place)
    inputs |= {"num_items_in_batch": torch.tensor(23), "shift_labels": inputs["labels"].flip(1)}
    assert_close(step(model, inputs), step(stock, inputs))
    assert heavy(ran) == FUSED


def test_logits_are_stored_without_labels_or_outside_training(place):
    model, _, inputs = pair(place)
    assert type(model(**inputs).logits) is not torch.Tensor
    assert type(model(inputs["input_ids"]).logits) is torch.Tensor
    assert type(model.eval()(**inputs).logits) is torch.Tensor


def test_logits_that_are_read_are_right_and_carry_a_gradient(place):
    def loss(outputs):
        logits = outputs.logits
        view, doubled = logits[:, 1:], logits * 2
        with torch.no_grad():
            assert logits.argmax(-1).shape == (2, 5)
        logits[..., 0] = 7
        return outputs.loss + view.square().mean() + doubled.logsumexp(-1).mean()

    model, stock, inputs = pair(place)
    assert_close(step(model, inputs, loss), step(stock, inputs, loss))
    assert_close(model(**inputs).logits, stock(**inputs).logits)


def test_what_is_derived_without_gradients_has_none(place):
    def loss(outputs):
        view = outputs.logits[:, 1:]
        with torch.no_grad():
            softened, same = view / 2, view.float()
        return (softened * same).sum()

    model, stock, inputs = pair(place)
    assert_close(step(model, inputs, loss), step(stock, inputs, loss))


def test_a_checkpoint_may_be_the_first_to_read_the_logits(place):
    def loss(outputs):
        return checkpoint(torch.logsumexp, outputs.logits, -1, use_reentrant=False).sum()

    model, stock, inputs = pair(place)
    assert_close(step(model, inputs, loss), step(stock, inputs, loss))


@pytest.mark.parametrize("setting", ["find_unused_parameters", "static_graph", None])
def test_logits_keep_their_gradient_under_data_parallelism(place, monkeypatch, setting):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, stock, inputs = pair(place)
    group = torch.distributed
    group.init_process_group("gloo", store=group.HashStore(), rank=0, world_size=1)
    try:
        settings = {setting: True} if setting else {}
        for each in (stock, torch.nn.parallel.DistributedDataParallel(model, **settings)):
            outputs = each(**inputs)
            (outputs.loss + outputs.logits.square().mean()).backward()
        # The wrapper goes first: as the group's last owner it would join threads under the GIL.
        del each
        gc.collect()
    finally:
        group.destroy_process_group()
    assert (type(outputs.logits) is torch.Tensor) == bool(setting)
    assert_close(*([each.grad for each in one.parameters()] for one in (model, stock)))


def test_logits_that_can_no_longer_be_right_are_refused(place):
    class Own(torch.autograd.Function):
        forward = staticmethod(lambda _, logits: logits.sum())

    model, _, inputs = pair(place)
    outputs = model(**inputs)
    with pytest.raises(RuntimeError, match=r"autograd\.Function"):
        Own.apply(outputs.logits)
    (read := model(**inputs).logits).argmax(-1)
    with pytest.raises(RuntimeError, match=r"autograd\.Function"):
        Own.apply(read)
    rows, target = outputs.logits.flatten(0, 1), inputs["labels"].flatten()
    with pytest.raises(RuntimeError, match=r"autograd\.Function"):
        checkpoint(torch.nn.functional.cross_entropy, rows, target, use_reentrant=True)
    outputs.loss.backward()
    model.lm_head.weight.data -= 1e-3 * model.lm_head.weight.grad
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        outputs.logits.argmax(-1)


def test_a_copy_has_its_own_head_and_undo_leaves_nothing(place, ran):
    _, model, inputs = pair(place)
    with rocke.torch.accelerate(model, only="loss") as done:
        assert "linear_cross_entropy" in repr(done)
        pickle.loads(pickle.dumps(model))(**inputs)
    assert ran == FUSED
    assert type(model(**inputs).logits) is torch.Tensor
    assert not model._forward_hooks
    assert not model._forward_pre_hooks


def test_a_head_of_another_kind_is_left_with_its_reason(place):
    _, model, _ = pair(place)
    model.lm_head = torch.nn.Sequential(model.lm_head)
    assert "not an nn.Linear" in rocke.torch.accelerate(model, only="loss").kept["lm_head"]


def test_a_compiled_function_may_be_given_the_logits(place, compiled):
    model, stock, inputs = pair(place)
    largest = compiled(lambda logits: logits.amax(-1))
    assert_close(largest(model(**inputs).logits), largest(stock(**inputs).logits))


def test_it_compiles_into_one_graph(place, ran, compiled):
    model, stock, inputs = pair(
        place, "gemma2", num_hidden_layers=1, layer_types=["full_attention"]
    )
    inputs["use_cache"] = False
    run = compiled(model)
    assert_close(step(model, inputs, run=run), step(stock, inputs))
    assert ran["linear_cross_entropy_backward"] == 1
    assert ran["gemm"] == 0
    assert_close(run(**inputs).logits, stock(**inputs).logits)
