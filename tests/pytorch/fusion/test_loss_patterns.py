"""The back end's patterns for a head's loss and for an embedding."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch.nn.functional import cross_entropy, embedding, linear  # noqa: E402

from helpers.fusion import checked, learned, trained  # noqa: E402
from rocke.torch import _operations  # noqa: E402


def head(place):
    target = torch.randint(24, (2, 6), device=place)
    target[0, 2] = -100
    return *learned(place, (2, 6, 16), (24, 16), (24,), dtype=torch.float32), target


def shifted_and_capped(x, weight, bias, target):
    logits = torch.tanh(linear(x, weight, bias) / 2) * 2
    return cross_entropy(logits[:, :-1].flatten(0, 1), target[:, 1:].flatten(), label_smoothing=0.1)


def classes_second(x, weight, bias, target):
    logits = (x @ weight.T * 0.5).transpose(1, 2)
    return cross_entropy(logits, target, reduction="none", label_smoothing=0.2)


def padded_vocabulary(x, weight, bias, target):
    logits = (x @ weight.T + bias)[..., :20].reshape(-1, 20)
    return cross_entropy(logits, target.view(-1) % 20, reduction="sum", ignore_index=3)


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (shifted_and_capped, "bias, label_smoothing=0.1, softcap=2.0"),
        (classes_second, "reduction=none, label_smoothing=0.2, logit_scale=0.5"),
        (padded_vocabulary, "bias, ignore_index=3, reduction=sum"),
    ],
)
def test_a_head_and_its_loss_become_one_op(place, function, keywords):
    assert trained(function, *head(place)).fused == [f"linear_cross_entropy: {keywords}"]


def test_it_follows_symbolic_sizes_and_needs_no_gradient(place):
    inputs = [each.detach() for each in head(place)]
    (fused,) = checked(shifted_and_capped, *inputs, dynamic=True).fused
    assert fused.startswith("linear_cross_entropy")


def returns_its_logits(x, weight, bias, target):
    logits = linear(x, weight)
    return cross_entropy(logits.view(-1, 24), target.view(-1)), logits


def classes_are_tokens(x, weight, bias, target):
    return cross_entropy(linear(x[0], weight).T, target.flatten().repeat(2) % 6)


def adds_a_term_of_its_own(x, weight, bias, target):
    logs = linear(x[1], weight).log_softmax(1)
    return torch.nn.functional.nll_loss(logs, target[1]) * 0.9 + logs.sum(1).mean() * 0.1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (returns_its_logits, "logits have another use"),
        (classes_are_tokens, "not the product's columns"),
        (adds_a_term_of_its_own, "log-probabilities have another use"),
    ],
)
def test_any_other_loss_is_left_with_its_reason(place, function, reason):
    compiled = trained(function, *head(place))
    assert compiled.fused == ["gemm"]
    assert reason in compiled.left["_log_softmax"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_tied_heads_gradient_is_scaled_and_added_by_the_embeddings(place, monkeypatch, dtype):
    def tied(weight, ids):
        return cross_entropy(linear(embedding(ids, weight), weight).float(), ids.flip(0))

    def spy(op, arguments, *rest):
        seen[op.name] = {name for name, each in arguments.items() if each is not None}
        return invoke(op, arguments, *rest)

    seen, invoke = {}, _operations.invoke
    monkeypatch.setattr(_operations, "invoke", spy)
    rest = "eager" if place.type == "cpu" else "inductor"
    trained(
        tied, *learned(place, (24, 16), dtype=dtype), torch.arange(9, device=place) % 5, rest=rest
    )
    assert seen["embedding_backward"] >= {"dresidual", "factor"}


def test_a_tied_embedding_is_taken_and_still_refuses_a_bad_id(place):
    def tied(weight, ids):
        return cross_entropy(linear(embedding(ids, weight, 2), weight), ids.flip(0))

    weight, ids = head(place)[1], torch.arange(9, device=place) % 5
    compiled = trained(tied, weight, ids)
    assert compiled.fused == ["embedding: padding_idx=2", "linear_cross_entropy"]
    if place.type == "cpu":  # on a GPU, a failed assertion ends the process's use of it
        with pytest.raises(RuntimeError, match="outside the embedding's table"):
            compiled.compiled(weight, ids + 20)
