"""Attention's autograd: dropout under PyTorch's generator, and the gradient of every float."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch.nn import functional as F  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import rocke.torch  # noqa: E402
from helpers.fusion import Compiled, learned  # noqa: E402
from rocke import flash_attn  # noqa: E402
from rocke.torch import attention  # noqa: E402

KEYS = 32
BOUNDS = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def qkv(place, dtype=torch.float16):
    return learned(place, (2, 19, 2, KEYS), *[(2, KEYS, 2, KEYS)] * 2, dtype=dtype)


def kept_by(attend, q, k, v):
    """With equal scores and the identity for values, the output is the mask."""
    identity = torch.eye(KEYS).to(v)[:, None].expand_as(v).contiguous().requires_grad_()
    torch.manual_seed(5)
    kept = attend((q * 0).detach().requires_grad_(), k, identity).transpose(1, 2) > 0
    torch.manual_seed(5)
    return kept


def exact(q, k, v, factors, bias=0, alibi_slopes=None, sinks=None):
    logits = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / KEYS**0.5 + bias
    if alibi_slopes is not None:
        keys = torch.arange(KEYS, device=q.device)
        logits = logits - alibi_slopes[:, None, None] * (keys[-q.shape[1] :, None] - keys).abs()
    if sinks is not None:
        logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:3], 1)], -1)
    weights = logits.softmax(-1)[..., :KEYS] * factors
    return (weights @ v.transpose(1, 2)).transpose(1, 2), logits.logsumexp(-1)


def assert_gradients(results, leaves, reference, dtype=torch.float16):
    wide = [each.detach().double().requires_grad_() for each in leaves]
    wanted = reference(*wide)[: len(results)]
    incoming = [torch.randn_like(each) for each in results]
    ours = torch.autograd.grad(results, leaves, incoming)
    theirs = torch.autograd.grad(wanted, wide, [each.double() for each in incoming])
    for got, right in zip((*results, *ours), (*wanted, *theirs), strict=True):
        assert (got - right).abs().max() <= BOUNDS[dtype] * right.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_float_has_the_gradient_of_float64(place, dtype):
    operands = qkv(place, dtype)
    terms = learned(place, (1, 2, 19, KEYS), (2,), (2,), dtype=torch.float32)
    factors = kept_by(lambda *x: attention(*x, dropout=0.25), *operands).double() / 0.75
    named = {"bias": terms[0], "alibi_slopes": terms[1] / 16, "sinks": terms[2]}
    results = attention(*operands, **named, dropout=0.25, return_lse=True)
    assert_gradients(
        results,
        [*operands, *terms],
        lambda q, k, v, bias, slopes, sinks: exact(q, k, v, factors, bias, slopes / 16, sinks),
        dtype,
    )


def by_heads(function):
    return lambda *x, **how: function(*(t.transpose(1, 2) for t in x), **how).transpose(1, 2)


DOORS = {
    "sdpa": by_heads(rocke.torch.scaled_dot_product_attention),
    "flash": flash_attn.flash_attn_func,
    "ordered": lambda *x, **how: flash_attn.flash_attn_func(*x, **how, deterministic=True),
}


@pytest.mark.parametrize("door", DOORS)
def test_dropout_p_follows_the_seed_in_both_passes(place, door):
    def attend(*operands):
        return DOORS[door](*operands, dropout_p=0.5)

    operands = qkv(place)
    kept = kept_by(attend, *operands)
    assert 0.45 < kept.float().mean() < 0.55
    first = attend(*operands)
    assert not torch.equal(first, attend(*operands))
    assert_gradients([first], operands, lambda *x: exact(*x, kept * 2.0))


def test_sdpas_mask_has_a_gradient_when_nothing_else_needs_one(place):
    q, k, v = (each.detach() for each in qkv(place))
    (bias,) = learned(place, (2, 1, 1, KEYS))
    out = DOORS["sdpa"](q, k, v, attn_mask=bias)
    assert_gradients([out], [bias], lambda b: exact(q.double(), k.double(), v.double(), 1, b))


def test_the_op_keeps_its_lse_and_runs_once(place):
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), keywords=None):
            names.append(op.name())
            return op(*args, **keywords or {})

    names = []
    with Calls():
        out, lse = torch.ops.rocke.attention(*qkv(place), dropout=0.1, seed=3)
        out.sum().backward()
    assert lse is None
    assert [name for name in names if "rocke" in name] == [
        "rocke::attention",
        "rocke::attention_backward",
    ]


def test_a_scaled_loss_overflows_only_where_the_gradient_does(place):
    """dout v' is far past float16's range."""
    q, k, v = qkv(place)
    (bias,) = learned(place, (19, KEYS), dtype=torch.float32)
    q, k = ((each.detach() / 64).requires_grad_() for each in (q, k))
    factors = kept_by(lambda *x: attention(*x, dropout=0.5), q, k, v) * 2.0
    out = attention(q, k, v, bias=bias, dropout=0.5)
    incoming = torch.randn_like(out).sign() * 60000
    wide = [each.detach().double().requires_grad_() for each in (q, k, v, bias)]
    wanted = torch.autograd.grad(exact(*wide[:3], factors, wide[3])[0], wide, incoming.double())
    for got, right in zip(torch.autograd.grad(out, (q, k, v, bias), incoming), wanted):
        fits = right.abs() < (60000 if got.dtype == torch.float16 else torch.inf)
        assert (got - right)[fits].abs().max() <= 4e-3 * right.abs().max()


@pytest.mark.parametrize("how", ["reentrant", "plain", "compiled", "rocke"])
def test_a_checkpoint_draws_the_same_mask_again(place, compiled, how):
    def attend(q, k, v):
        def inner(q, k, v):
            return attention(q, k * 2, v, dropout=0.5) * 1

        return checkpoint(inner, q, k, v, use_reentrant=how == "reentrant")

    if how == "rocke":
        attend = Compiled(attend, "eager" if place.type == "cpu" else "inductor").compiled
    attend = compiled(attend) if how == "compiled" else attend
    operands = qkv(place)
    factors = kept_by(attend, *operands) * 2.0
    out = attend(*operands)
    torch.rand(3, device=place)
    out.backward(incoming := torch.randn_like(out))
    q, k, v = wide = [each.detach().double().requires_grad_() for each in operands]
    exact(q, k * 2, v, factors)[0].backward(incoming.double())
    for got, right in zip(operands, wide):
        assert (got.grad - right.grad).abs().max() <= 4e-3 * right.grad.abs().max()


def test_two_calls_in_a_compiled_graph_draw_two_masks(place, compiled):
    twice = compiled(lambda *x: [attention(*x, dropout=0.5) for _ in range(2)])
    operands = qkv(place)
    first, second = twice(*operands), twice(*operands)
    assert not torch.equal(*first) and not torch.equal(first[0], second[0])


def test_each_replay_of_a_graph_draws_anew(gpu):
    operands = qkv(gpu)

    def step():
        out = attention(*operands, dropout=0.5)
        return out.detach(), torch.autograd.grad(out.sum(), operands[2])[0]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        out, dv = step()
    seen = []
    for _ in range(2):
        graph.replay()
        seen.append(out.clone())
        # The output is linear in v, so this holds only if both passes had one mask.
        assert abs((dv.float() * operands[2]).sum() - out.float().sum()) < 0.1
    assert not torch.equal(*seen)


def test_the_ops_pass_opcheck(place):
    operands, (bias,) = qkv(place), learned(place, (2, 19, KEYS))
    how = {"bias": bias, "seeds": torch.tensor([1], device=place), "dropout": 0.1}
    torch.library.opcheck(torch.ops.rocke.attention.default, operands, how)
    with torch.no_grad():
        out, lse = torch.ops.rocke.attention(*operands, **how, return_lse=True)
    given = [each.detach() for each in (out, *operands, out, lse)]
    how["bias"] = bias.detach()
    torch.library.opcheck(torch.ops.rocke.attention_bias_backward.default, given, how)


def drawn_in_place(q, k, v, bias):
    weights = (q @ k.mT / KEYS**0.5 + bias).softmax(-1)
    return weights * torch.empty_like(weights).bernoulli_(0.75).div_(0.75) @ v


SOFTMAX = {
    "drawn in place": drawn_in_place,
    "sdpa": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias, 0.25),
    "written out": lambda q, k, v, bias: (
        F.dropout((q @ k.mT / KEYS**0.5 + bias).float().softmax(-1).to(v.dtype), 0.25) @ v
    ),
}


@pytest.mark.parametrize("form", SOFTMAX)
def test_the_back_end_takes_dropout_and_a_learned_bias(place, form):
    (bias,) = learned(place, (1, 2, 19, KEYS))
    done = Compiled(by_heads(lambda *x, bias: SOFTMAX[form](*x, bias)), fullgraph=True)
    operands = qkv(place)
    factors = kept_by(lambda *x: done.compiled(*x, bias=bias), *operands).double() / 0.75
    out = done.compiled(*operands, bias=bias)
    assert done.fused == ["attention: bias, seeds, dropout=0.25"]
    assert set(done.left) <= {"randint", "clone", "_to_copy"}
    assert_gradients([out], [*operands, bias], lambda q, k, v, b: exact(q, k, v, factors, b))


def test_scores_that_a_mask_replaces_have_no_gradient(place):
    def attend(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, torch.finfo(q.dtype).min).softmax(-1) @ v

    hidden = torch.rand(2, 1, 9, 9, device=place) < 0.3
    hidden[0, 0, 4] = True
    operands = learned(place, *[(2, 2, 9, 16)] * 3, dtype=torch.float32)
    done = Compiled(attend, fullgraph=True).check_gradients(*operands, hidden)
    assert done.fused == ["attention: bias"]


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_lse_of_flash_attention_has_a_gradient(place, deterministic):
    q, k, v = qkv(place)
    _, lse, _ = flash_attn.flash_attn_func(
        q, k, v, deterministic=deterministic, return_attn_probs=True
    )
    wide = [each.detach().double().requires_grad_() for each in (q, k)]
    exact = (torch.einsum("bqhd,bkhd->bhqk", *wide) / KEYS**0.5).logsumexp(-1)
    pairs = zip(torch.autograd.grad(lse.sum(), (q, k)), torch.autograd.grad(exact.sum(), wide))
    for found, expected in pairs:
        assert (found - expected).abs().max() < BOUNDS[q.dtype] * expected.abs().max()
