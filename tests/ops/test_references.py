"""The references of the row ops, convolution, experts and the delta rule, beside PyTorch."""

import numpy as np
import pytest

from rocke import reference
from rocke.catalogue.elementwise import BINARY, GATES, UNARY

torch = pytest.importorskip("torch", exc_type=ImportError)
F = torch.nn.functional


@pytest.fixture
def normal():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, dtype=torch.float64, generator=generator)


def assert_same(ours, theirs):
    assert np.shape(ours) == theirs.shape
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-10, atol=1e-12)


def test_row_ops(normal):
    x, residual, weight, bias = normal(3, 5, 40), normal(3, 5, 40), normal(40), normal(40)
    assert_same(
        reference.rms_norm(x, weight, residual=residual),
        F.rms_norm(x + residual, (40,), weight, 1e-6),
    )
    assert_same(reference.layer_norm(x, weight, bias), F.layer_norm(x, (40,), weight, bias))
    assert_same(reference.softmax(x), x.softmax(-1))
    assert_same(reference.softmax(x, 0, log=True), x.log_softmax(0))
    for name, theirs in (("sum", x.sum), ("mean", x.mean), ("max", x.amax), ("min", x.amin)):
        assert_same(reference.reduce(name, x, (0, 2)), theirs((0, 2)))


def test_elementwise_functions(normal):
    x, y = normal(4, 30), normal(30)
    theirs = {"gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "gelu": F.gelu, "silu": F.silu}
    theirs["relu2"] = lambda x: x.relu().square()
    for name in UNARY:
        assert_same(reference.elementwise(name, x), (theirs.get(name) or getattr(torch, name))(x))
    for name in BINARY:
        wanted = F.prelu(x, y) if name == "leaky_relu" else getattr(torch, name)(x, y)
        assert_same(reference.elementwise(name, x, y), wanted)
    for name, activation in GATES.items():
        assert_same(reference.elementwise(name, x), theirs[activation](x[:, :15]) * x[:, 15:])


def test_rotary_is_a_complex_product(normal):
    x, angles, positions = normal(5, 3, 16), normal(9, 8), [8, 0, 3, 3, 1]
    turns = torch.exp(1j * angles[positions, None])
    tables = (angles.cos(), angles.sin(), positions)
    halves = torch.complex(*x.chunk(2, -1)) * turns
    assert_same(reference.rotary(x, *tables), torch.cat([halves.real, halves.imag], -1))
    pairs = torch.view_as_complex(x.view(5, 3, 8, 2)) * turns
    assert_same(
        reference.rotary(x, *tables, interleaved=True), torch.view_as_real(pairs).flatten(2)
    )


def channels_last(tensor):
    return tensor.detach().movedim(1, -1)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution_and_its_gradients(normal, rank):
    size, taps = (11, 8, 7)[:rank], (3, 2, 3)[:rank]
    window = {
        "stride": (2, 3, 1)[:rank],
        "padding": (1, 0, 2)[:rank],
        "dilation": (2, 1, 2)[:rank],
        "groups": 2,
    }
    x, w, bias = (
        normal(2, 6, *size).requires_grad_(),
        normal(4, 3, *taps).requires_grad_(),
        normal(4),
    )
    y = getattr(F, f"conv{rank}d")(x, w, bias, **window)
    dy = normal(*y.shape)
    y.backward(dy)
    dx, dw, x, w, y, dy = map(channels_last, (x.grad, w.grad, x, w, y, dy))
    assert_same(
        reference.conv(x, w, bias=bias, residual=dy, activation="relu", **window), (y + dy).relu()
    )
    assert_same(reference.conv_data_grad(dy, w, size, **window), dx)
    assert_same(reference.conv_weight_grad(x, dy, taps, **window), dw)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pooling_and_im2col(normal, ceil_mode):
    x = normal(2, 3, 10, 9)
    image, window = channels_last(x), {"kernel_size": (3, 2), "stride": 2, "padding": 1}
    more = {"ceil_mode": ceil_mode, "dilation": (2, 1)}
    assert_same(
        reference.max_pool(image, **window, **more),
        channels_last(F.max_pool2d(x, **window, **more)),
    )
    for include in (False, True):
        more = {"ceil_mode": ceil_mode, "count_include_pad": include}
        assert_same(
            reference.avg_pool(image, **window, **more),
            channels_last(F.avg_pool2d(x, **window, **more)),
        )
    columns = F.unfold(x, **window).view(2, 3, 6, 5, 5).permute(0, 3, 4, 2, 1)
    assert_same(reference.im2col(image, **window), columns.flatten(3))


def test_experts(normal):
    x, gate_up, down, logits = normal(7, 12), normal(4, 10, 12), normal(4, 12, 5), normal(7, 4)
    weights, ids = logits.softmax(-1).topk(2)
    for ours, theirs in zip(reference.topk_softmax(logits, 2), (weights, ids)):
        assert_same(ours, theirs)
    assert_same(reference.moe_sort(ids.numpy(), 4)[0], ids.flatten().argsort(stable=True))
    gate, up = torch.einsum("tkih,th->tki", gate_up[ids], x).chunk(2, -1)
    wanted = torch.einsum("tk,tkhi,tki->th", weights, down[ids], F.silu(gate) * up)
    assert_same(
        reference.fused_moe(*(each.numpy() for each in (x, gate_up, down, weights, ids))), wanted
    )


def test_the_delta_rule_equals_its_parallel_form(normal):
    """The whole sequence as one chunk, which shares no step with the recurrence."""
    q, k, v, first = normal(2, 9, 6), normal(2, 9, 6), normal(4, 9, 5), normal(4, 6, 5)
    g, beta = -normal(4, 9).abs(), normal(4, 9).sigmoid()
    tokens = [each.transpose(0, 1)[None] for each in (q, k, v, g, beta)]
    ours = reference.gated_delta_rule(*tokens, initial_state=first[None], normalize=True)
    step = reference.gated_delta_step(*(each[:, 0] for each in tokens), first[None], normalize=True)
    q, k = ((x / (x.square().sum(-1, True) + 1e-6).sqrt()).repeat_interleave(2, 0) for x in (q, k))
    total, beta = g.cumsum(1)[..., None], beta[..., None]
    decay = (total - total.mT).exp().tril()
    system = torch.eye(9) + (beta * decay * (k @ k.mT)).tril(-1)
    changes = torch.linalg.solve(system, beta * (v - total.exp() * k @ first))
    out = (total.exp() * q @ first + decay * (q @ k.mT) @ changes) / 6**0.5
    assert_same(ours[0][0], out.transpose(0, 1))
    assert_same(ours[1][0], total[:, -1:].exp() * first + k.mT @ (decay[:, -1, :, None] * changes))
    assert_same(step[0][0], out[:, 0])
