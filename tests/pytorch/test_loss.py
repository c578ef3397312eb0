"""linear_cross_entropy and embedding, against float64 autograd."""

import math
from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch.nn import functional  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import rocke.torch  # noqa: E402
from helpers.autograd import assert_near  # noqa: E402
from rocke.torch import linear_cross_entropy  # noqa: E402


def plain(x, weight, target, bias=None, softcap=None, logit_scale=1, **keywords):
    logits = functional.linear(x, weight, bias) * logit_scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    flat = functional.cross_entropy(logits.flatten(0, -2), target.long().flatten(), **keywords)
    return flat.view(target.shape) if flat.ndim else flat


def head(place, dtype=torch.float32, tokens=(2, 7), hidden=16, vocabulary=40):
    x = torch.randn(*tokens, hidden).to(place, dtype).requires_grad_()
    weight = (torch.randn(vocabulary, hidden) / hidden**0.5).to(place, dtype).requires_grad_()
    target = torch.randint(vocabulary, tokens)
    target.view(-1)[::5] = -100
    return x, weight, target.to(place)


def wide(*tensors):
    return [each.detach().double().requires_grad_() for each in tensors]


def assert_gradients(function, leaves, factor=0.37, roundings=4):
    """`function` takes a form of the loss and the leaves."""
    exact_leaves = wide(*leaves)
    loss, exact = function(linear_cross_entropy, *leaves), function(plain, *exact_leaves)
    assert loss.dtype == torch.float32
    assert_near(loss.to(leaves[0].dtype), exact, roundings)
    grad = (torch.rand(loss.shape) + 0.5).to(loss) * factor
    found = torch.autograd.grad(loss, leaves, grad)
    for given, wanted in zip(found, torch.autograd.grad(exact, exact_leaves, grad.double())):
        assert_near(given, wanted, roundings)


@pytest.mark.parametrize(
    ("dtype", "keywords"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {"reduction": "sum", "softcap": 2.0, "logit_scale": 1.5}),
        (torch.float32, {"reduction": "none", "label_smoothing": 0.2, "logit_scale": 0.7}),
    ],
)
def test_the_gradients_are_those_of_float64(place, dtype, keywords):
    x, weight, target = head(place, dtype)
    bias = torch.randn(40).to(place, dtype).requires_grad_()
    assert_gradients(
        lambda loss, x, w, b: loss(x[:, :-1], w, target.int()[:, 1:], bias=b, **keywords),
        (x, weight, bias),
        roundings=16 if dtype == torch.float32 else 3,
    )


@pytest.mark.parametrize("vocabulary", [32003, 50257, 128256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_real_vocabulary(gpu, vocabulary, dtype, reduction):
    x, weight, target = head(gpu, dtype, (3, 111), 256, vocabulary)
    target[0, 1] = vocabulary - 1
    assert_gradients(lambda loss, x, w: loss(x, w, target, reduction=reduction), (x, weight))


def test_a_retained_graph_gives_the_same_gradients_again(place):
    x, weight, target = head(place)
    loss = linear_cross_entropy(x, weight, target) * 3
    first = torch.autograd.grad(loss, (x, weight), retain_graph=True)
    for again in (torch.autograd.grad(loss, (x, weight), retain_graph=k) for k in (True, False)):
        assert all(map(torch.equal, first, again))
    assert_near(first[0], 3 * torch.autograd.grad(plain(x, weight, target), x)[0], 16)


def test_it_may_be_checkpointed(place):
    x, weight, target = head(place)

    def checkpointed(loss, x, weight):
        return checkpoint(loss, x, weight, target, use_reentrant=False)

    assert_gradients(checkpointed, (x, weight), roundings=16)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_derivative_is_refused(place, reduction):
    x, weight, target = head(place)
    loss = linear_cross_entropy(x, weight, target, reduction=reduction).sum()
    (dx,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(NotImplementedError, match="linear_cross_entropy"):
        dx.square().sum().backward()


def test_no_needless_gradient_is_computed(place):
    class Results(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), keywords=None):
            result = op(*args, **keywords or {})
            if "cross_entropy" in str(op):
                seen.append([each is not None for each in torch.utils._pytree.tree_leaves(result)])
            return result

    (x, weight, target), seen = head(place), []
    with Results():
        linear_cross_entropy(x, weight.detach(), target).backward()
        with torch.no_grad():
            linear_cross_entropy(x, weight, target)
    assert seen == [[True, True, False, False], [True]]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_scale_rescues_small_float16_gradients(place, reduction):
    x, weight, target = head(place, torch.float16)
    bias = torch.zeros_like(weight[:, 0])
    bias[20:] = -18  # these chances are below the least float16
    target = target.where(target < 20, 3)

    def unlikely_rows(loss, x, weight, bias):
        result = loss(x, weight, target, bias=bias, reduction=reduction).mean()
        return torch.autograd.grad(result * 2**16, weight)[0][20:]

    exact = unlikely_rows(plain, *wide(x, weight, bias))
    assert_near(unlikely_rows(linear_cross_entropy, x, weight, bias), exact, 16)


def test_float16_gradients_reach_the_largest_float16(place):
    x, weight, target = head(place, torch.float16)
    leaves = wide(x, weight)
    exact = torch.autograd.grad(plain(*leaves, target), leaves)
    scale = 65000 / max(each.abs().max().item() for each in exact)
    found = torch.autograd.grad(linear_cross_entropy(x, weight, target) * scale, (x, weight))
    for given, wanted in zip(found, exact):
        assert_near(given, wanted * scale, 4)


def test_autocast_chooses_the_type_of_the_products(place):
    x, weight, target = head(place)
    with torch.autocast(place.type, torch.bfloat16):
        loss = linear_cross_entropy(x, weight, target)
    assert loss == linear_cross_entropy(x.bfloat16(), weight.bfloat16(), target)
    assert torch.autograd.grad(loss, weight)[0].dtype == torch.float32


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_targets_give_nan_and_zeros_as_in_pytorch(place, tokens):
    x, weight, target = head(place, tokens=(tokens,))
    for form in (plain, linear_cross_entropy):
        loss = form(x, weight, torch.full_like(target, -100))
        assert math.isnan(loss.item())
        assert not any(each.any() for each in torch.autograd.grad(loss, (x, weight)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_passes_pytorchs_own_checks(place, reduction):
    op = torch.ops.rocke.linear_cross_entropy.default
    torch.library.opcheck(op, head(place), {"reduction": reduction})


def test_a_step_is_captured_and_replayed(gpu):
    x, weight, target = head(gpu, torch.bfloat16, (600,), 64, 5003)

    def step():
        rows = rocke.torch.embedding(weight, target) + x
        return torch.autograd.grad(linear_cross_entropy(rows, weight, target) * 2, (x, weight))

    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        replayed = step()
    target.copy_(target.roll(3))
    graph.replay()
    assert all(map(torch.equal, replayed, step()))


@pytest.mark.parametrize("padding_idx", [None, -2])
def test_an_embedding_has_the_gradient_of_float64(place, padding_idx):
    table = torch.randn(11, 24).to(place, torch.bfloat16).requires_grad_()
    ids = torch.randint(11, (30, 3), device=place).T
    (exact,) = wide(table)
    rocke.torch.embedding(table, ids, padding_idx).sum().backward()
    functional.embedding(ids, exact, padding_idx).sum().backward()
    assert torch.equal(table.grad.double(), exact.grad)


def test_an_embedding_passes_pytorchs_own_checks(place):
    table = torch.randn(11, 24, device=place, requires_grad=True)
    check = partial(torch.library.opcheck, torch.ops.rocke.embedding.default)
    check((table, torch.randint(11, (2, 5), device=place)), {"padding_idx": 1})
