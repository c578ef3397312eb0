"""Autograd through the norms, softmax, rotary and the ops on each element, against float64."""

from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch.nn import functional as F  # noqa: E402

import rocke.torch as rt  # noqa: E402
from helpers.autograd import assert_near, assert_same_gradients, randn  # noqa: E402

ops = torch.ops.rocke
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def normed(layer, x, weight, bias=0, eps=1e-5):
    return (F.layer_norm if layer else F.rms_norm)(x, x.shape[-1:], eps=eps) * weight + bias


def rotated(x, cos, sin, interleaved=False):
    pairs, (cos, sin) = cos.shape[-1], (each[..., None, :].to(x) for each in (cos, sin))
    turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    both = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([both.flatten(-2), rest], -1)


def tables(place, *shape):
    angles = torch.randn(shape).to(place)
    return angles.cos(), angles.sin()


def saved_by(call):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), lambda t: t):
        call()
    return sorted(kept)


@pytest.mark.parametrize(
    ("layer", "types", "residual_shape"),
    [
        (False, (BF16, BF16, BF16), (3, 5, 72)),
        (True, (F16, F32, F32), (3, 5, 72)),
        (False, (F32, F16, F32), (3, 5, 72)),
        (True, (F16, F16, F16), (5, 72)),
    ],
)
def test_both_results_of_a_norm_with_a_residual_have_gradients(place, layer, types, residual_shape):
    shapes = (3, 5, 72), residual_shape, (72,)
    inputs = [randn(place, *shape, dtype=dtype) for shape, dtype in zip(shapes, types)]
    wide = [each.detach().double().requires_grad_() for each in inputs]
    norm = rt.layer_norm if layer else rt.rms_norm
    ours = norm(inputs[0], inputs[2], residual=inputs[1], offset=1, eps=1e-5)
    exact = normed(layer, wide[0] + wide[1], wide[2] + 1), wide[0] + wide[1]
    incoming = [torch.randn(each.shape).to(each) for each in ours]
    for used in (slice(0, 2), slice(0, 1), slice(1, 2)):
        how = {"retain_graph": True, "allow_unused": True}
        found = torch.autograd.grad(ours[used], inputs, incoming[used], **how)
        wanted = torch.autograd.grad(exact[used], wide, [g.double() for g in incoming[used]], **how)
        for given, each in zip(found, wanted):
            assert (given is None) == (each is None)
            if each is not None:
                assert_near(given, each, 8 if given.dtype == F32 else 2)


def test_a_norms_weight_and_bias_may_differ_between_rows(place):
    inputs = [randn(place, *shape) for shape in ((2, 7, 3, 40), (3, 40), (2, 1, 1, 40))]
    assert_same_gradients(rt.layer_norm, partial(normed, True), *inputs)


def test_only_what_the_backward_pass_reads_is_kept(place):
    x, stream, weight = randn(place, 4, 2, 16), randn(place, 4, 2, 16), randn(place, 16)
    assert saved_by(lambda: rt.rms_norm(x, weight, residual=stream)) == [16, 128]
    assert saved_by(lambda: rt.softmax(x)) == [128]
    assert saved_by(lambda: rt.rotary(x, *tables(place, 4, 8))) == [32, 32]
    assert (
        saved_by(lambda: ops.cast(ops.elementwise(x, stream, function="add"), out_dtype=F32)) == []
    )


def test_a_frozen_tensors_gradient_is_not_computed(place):
    class Results(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op.namespace == "rocke":
                made.append([each is not None for each in result])
            return result

    made, x, frozen = [], randn(place, 4, 2, 16), randn(place, 16).detach()
    out = rt.layer_norm(x, frozen, frozen)
    out = rt.activation("swiglu", frozen, rt.rotary(out, *tables(place, 4, 8), norm_weight=frozen))
    with Results(), torch.autograd.set_multithreading_enabled(False):
        out.sum().backward()
    assert made == [[False, True, False], [True, False], [True, False, False]]


@pytest.mark.parametrize(
    ("axis", "log", "dtype"), [(-1, False, F16), (0, True, F32), (1, True, F16)]
)
def test_softmax(place, axis, log, dtype):
    theirs = partial(torch.log_softmax if log else torch.softmax, dim=axis)
    x = randn(place, 5, 3, 37, dtype=dtype)
    assert_same_gradients(partial(rt.softmax, axis=axis, log=log), theirs, x, roundings=4)


def test_a_softmax_that_is_rounded_keeps_the_gradient_of_its_small_elements(place):
    x = torch.tensor([[0.0, -20.0, -1.0]], device=place, requires_grad=True)
    grad = torch.tensor([[0.0, 60000.0, 0.0]], device=place, dtype=F16)
    found = [
        torch.autograd.grad(out, x, grad)
        for out in (rt.softmax(x, out_dtype=F16), x.softmax(-1).half())
    ]
    torch.testing.assert_close(*found, atol=0, rtol=1e-5)


def test_softmax_follows_autocast(place):
    x = randn(place, 2, 8, dtype=BF16)
    with torch.autocast(place.type, BF16):
        assert rt.softmax(x).dtype == x.softmax(-1).dtype


@pytest.mark.parametrize(
    ("pairs", "interleaved", "norm"), [(8, True, False), (16, False, True), (6, False, True)]
)
def test_rotary(place, pairs, interleaved, norm):
    cos, sin = tables(place, 11, pairs)
    positions = torch.randint(11, (2, 5)).to(place)

    def ours(joined, weight=None):
        how = {"norm_weight": weight, "norm_offset": 1, "norm_eps": 0.1} if norm else {}
        return rt.rotary(joined[:, :, 1:4], cos, sin, positions, interleaved=interleaved, **how)

    def theirs(joined, weight=None):
        x = normed(False, joined[:, :, 1:4], weight + 1, eps=0.1) if norm else joined[:, :, 1:4]
        return rotated(x, cos[positions], sin[positions], interleaved)

    assert_same_gradients(ours, theirs, randn(place, 2, 5, 5, 32), *[randn(place, 32)] * norm)


_GELU_TANH = partial(F.gelu, approximate="tanh")
UNARY = {
    "relu": F.relu, "relu2": lambda x: F.relu(x) ** 2, "gelu": F.gelu, "gelu_tanh": _GELU_TANH,
    "silu": F.silu, "swiglu": lambda x: F.silu(x[..., :12]) * x[..., 12:],
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "erf", "exp", "log")},
    **{name: getattr(torch, name) for name in ("sqrt", "rsqrt", "abs", "neg")},
}  # fmt: skip
BINARY = {
    "geglu": lambda x, y: F.gelu(x) * y, "geglu_tanh": lambda x, y: _GELU_TANH(x) * y,
    "leaky_relu": lambda x, y: torch.where(x > 0, x, x * y),
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "maximum", "minimum")},
}  # fmt: skip


@pytest.mark.parametrize("name", UNARY | BINARY)
def test_every_function_of_elementwise(place, name):
    x, y = randn(place, 3, 5, 24), randn(place, 5, 1)
    # Zeros and ties, where PyTorch has a rule of its own.
    x.data[0, :, :2] = torch.cat([y * 0, y], -1)
    if name in ("log", "sqrt", "rsqrt"):
        x.data.abs_().add_(0.25)
    inputs = (x,) if name in UNARY else (x, y)
    assert_same_gradients(partial(ops.elementwise, function=name), (UNARY | BINARY)[name], *inputs)


def test_a_number_a_cast_and_a_permutation(place):
    def ours(x):
        x = ops.elementwise(x, function="leaky_relu", scalar=0.25)
        return ops.permute(ops.permute(ops.cast(x, out_dtype=F32), axes=[1, -1, 0])).half()

    def theirs(x):
        return F.leaky_relu(x, 0.25).permute(0, 2, 1)

    assert_same_gradients(ours, theirs, randn(place, 2, 3, 8))
    x = torch.tensor([1e5, 3, -7e4], device=place, requires_grad=True)
    ops.cast(x, out_dtype=F16, saturate=True).backward(torch.full_like(x, 2).half())
    assert x.grad.tolist() == [0, 2, 0]


def calls(place, dtype=F16, rows=4):
    """Of each op, with its arguments."""
    x, y = (randn(place, rows, 2, 16, dtype=dtype) for _ in range(2))
    weight, bias = (randn(place, 16, dtype=F32) for _ in range(2))
    return [
        (ops.rms_norm, (x, weight, None, y), {"offset": 1.0}),
        (ops.layer_norm, (x, weight, bias), {}),
        (ops.softmax, (x,), {"axis": 1}),
        (ops.rotary, (x, *tables(place, 4, 8), None, weight), {}),
        (ops.elementwise, (x, weight), {"function": "swiglu"}),
        (ops.cast, (x,), {"out_dtype": F32}),
        (ops.permute, (x,), {"axes": [2, 0, 1]}),
    ]


def first_result(op, arguments, keywords):
    out = op(*arguments, **keywords)
    leaves = [each for each in arguments if each is not None and each.requires_grad]
    return out[0] if isinstance(out, tuple) else out, leaves


@pytest.mark.parametrize("index", range(7))
def test_opcheck(place, index):
    op, arguments, keywords = calls(place)[index]
    torch.library.opcheck(op.default, arguments, keywords)


def test_a_gradient_with_strides_of_zero_and_an_empty_batch(place):
    for call in calls(place):
        out, leaves = first_result(*call)
        dense = torch.autograd.grad(out, leaves, torch.ones_like(out), retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(out.sum(), leaves), dense)
    for call in calls(place, rows=0):
        out, leaves = first_result(*call)
        for leaf, grad in zip(leaves, torch.autograd.grad(out.sum(), leaves)):
            assert grad.shape == leaf.shape and not grad.any()


def test_what_has_no_gradient_is_refused(place):
    with_residual, _, *others = calls(place)[:5]  # a plain norm has second derivatives
    for call in (with_residual, *others):
        out, leaves = first_result(*call)
        first = torch.autograd.grad(out.sum(), leaves[0], create_graph=True)[0]
        with pytest.raises(NotImplementedError, match="_backward has no gradient"):
            first.sum().backward()
    x, (cos, sin) = randn(place, 4, 2, 16), tables(place, 4, 8)
    with pytest.raises(NotImplementedError, match="no gradient for sin"):
        rt.rotary(x, cos, sin.requires_grad_()).sum().backward()
    with pytest.raises(NotImplementedError, match="no gradient for offset"):
        rt.rms_norm(x, x[0, 0], offset=torch.ones((), requires_grad=True))
    with pytest.raises(ValueError, match="name is one of relu"):
        rt.activation("mish", x)


def test_a_scaled_gradient_overflows_only_where_the_result_does(place):
    """Each product and sum on the way is beyond float16, and each gradient within it."""
    x = (torch.randn(6, 2, 16) * 100).to(place, F16).requires_grad_()
    weight = torch.full((16,), 3.0, device=place, requires_grad=True)
    grad = (torch.randn(6, 2, 16).sign() * 60000).to(place, F16)
    cos, sin = tables(place, 6, 8)
    gate = torch.full_like(x, -8).requires_grad_()
    for ours, theirs, inputs in [
        (rt.rms_norm, partial(normed, False), (x, weight)),
        (rt.layer_norm, partial(normed, True), (x, weight, weight.detach().requires_grad_())),
        (lambda x: rt.softmax(x / 128), lambda x: (x / 128).softmax(-1), (x,)),
        (
            lambda x, w: rt.rotary(x, cos, sin, norm_weight=w),
            lambda x, w: rotated(normed(False, x, w), cos, sin),
            (x, weight),
        ),
        (partial(rt.activation, "swiglu"), lambda g, x: F.silu(g) * x, (gate, x / 2)),
    ]:
        wide = [each.detach().double().requires_grad_() for each in inputs]
        exact = torch.autograd.grad(theirs(*wide), wide, grad.double())
        for given, wanted in zip(torch.autograd.grad(ours(*inputs), inputs, grad), exact):
            assert_near(given, wanted, 64 if given.dtype == F32 else 2)
