"""The ops of torch.library: values, gradients, shape functions, tracing and capture."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch.autograd import forward_ad  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import rocke.torch as rt  # noqa: E402
from helpers.autograd import assert_near, assert_same_gradients, randn  # noqa: E402

ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}


def test_a_wrong_gradient_fails_the_comparison(place):
    with pytest.raises(AssertionError):
        assert_same_gradients(lambda x: x + (x - x.detach()) / 100, lambda x: x, randn(place, 8))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_has_the_gradients_of_pytorchs(place, activation):
    assert_same_gradients(
        lambda *each: rt.linear(*each, activation=activation),
        lambda *each: ACTIVATIONS[activation](functional.linear(*each)),
        *(randn(place, *shape) for shape in [(2, 8, 24), (32, 24), (32,)]),
    )


@pytest.mark.parametrize(
    ("a", "b"), [((8, 16), (3, 16, 24)), ((2, 1, 8, 16), (3, 16, 24)), ((8, 16), (16, 24))]
)
def test_gradients_are_summed_over_broadcast_axes(place, a, b):
    assert_same_gradients(
        lambda a, b, residual: rt.gemm(a, b, alpha=0.5, residual=residual),
        lambda a, b, residual: 0.5 * a @ b + residual,
        *(randn(place, *shape) for shape in (a, b, (8, 1))),
    )


def test_linear_takes_a_vector_and_an_empty_batch(place):
    x, weight = randn(place, 24), randn(place, 32, 24)
    assert_near(rt.linear(x, weight), weight.double() @ x.double())
    rt.linear(randn(place, 0, 24), weight).sum().backward()
    assert weight.grad.shape == weight.shape and not weight.grad.any()


def test_scaled_products_run_and_refuse_a_gradient(place):
    a, b = (
        torch.ones(shape, device=place).to(torch.float8_e4m3fn) for shape in [(16, 32), (32, 16)]
    )
    scale = torch.full((), 0.5, device=place, requires_grad=True)
    result = rt.gemm(a, b, scale_a=scale, out_dtype=torch.float16)
    assert (result == 16).all()
    with pytest.raises(NotImplementedError, match="no gradient with scales"):
        result.sum().backward()
    with pytest.raises(TypeError, match="give out_dtype"):
        rt.gemm(a, b)


def exact_attention(q, k, v, sinks=None, hidden=None):
    k, v = (each.repeat_interleave(q.shape[-2] // k.shape[-2], -2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    if hidden is not None:
        scores = scores.masked_fill(hidden.to(q.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., : k.shape[1]], v)


def test_attention_has_gradients_for_q_k_v_and_sinks(place):
    inputs = [
        randn(place, *shape) for shape in [(2, 9, 4, 32), (2, 13, 2, 32), (2, 13, 2, 32), (4,)]
    ]
    assert_same_gradients(
        lambda q, k, v, sinks: rt.attention(q, k, v, sinks=sinks, causal=True),
        lambda *each: exact_attention(*each, hidden=torch.ones(9, 13).triu(5).bool()),
        *inputs,
        roundings=4,
    )


def test_variable_length_attention_has_gradients(place):
    starts = torch.tensor([0, 5, 12], device=place)
    second = torch.arange(12) >= 5
    assert_same_gradients(
        lambda *each: rt.attention(*each, cu_seqlens_q=starts, cu_seqlens_k=starts),
        lambda *each: exact_attention(*(t[None] for t in each), hidden=second[:, None] != second)[
            0
        ],
        *(randn(place, 12, 2, 32) for _ in "qkv"),
        roundings=4,
    )


@pytest.mark.parametrize("name", ["q_factor", "k_factor", "v_factor", "k_scale", "v_scale"])
def test_a_scale_that_attentions_backward_pass_lacks_is_refused(place, name):
    q = randn(place, 1, 8, 2, 32)
    value = 2.0 if name.endswith("factor") else torch.full((2,), 2.0, device=place)
    out, _ = torch.ops.rocke.attention(q, q, q, **{name: value})
    with pytest.raises(NotImplementedError, match=f"no gradient with {name}"):
        out.sum().backward()


def test_a_learned_option_is_refused(place):
    q, learned = randn(place, 1, 8, 8, 32).detach(), torch.tensor(0.2, requires_grad=True)
    for name, call in {
        "scale": lambda: rt.attention(q, q, q, scale=learned),
        "alpha": lambda: rt.gemm(q, q.mT, alpha=learned),
        "eps": lambda: rt.rms_norm(q, eps=learned),
    }.items():
        with pytest.raises(NotImplementedError, match=f"no gradient for {name}"):
            call()


@pytest.mark.parametrize("traced", [False, True])
def test_halves_that_are_merged_by_their_lse_have_the_gradients_of_the_whole(place, traced):
    def merged(q, k, v, sinks):
        first, a = rt.attention(q, k[:, :7], v[:, :7], sinks=sinks, return_lse=True)
        second, b = rt.attention(q, k[:, 7:], v[:, 7:], return_lse=True)
        return torch.lerp(second.float(), first.float(), (a - b).sigmoid().mT[..., None]).half()

    shapes = [(2, 9, 4, 32), (2, 13, 2, 32), (2, 13, 2, 32), (4,)]
    ours = torch.compile(merged, fullgraph=True, backend="aot_eager") if traced else merged
    assert_same_gradients(ours, exact_attention, *(randn(place, *s) for s in shapes), roundings=6)


def test_lse_alone_has_a_gradient(place):
    v = randn(place, 1, 13, 2, 32).detach()
    assert_same_gradients(
        lambda q, k: rt.attention(q, k, v, scale=0.25, return_lse=True)[1].half(),
        lambda q, k: (torch.einsum("bqhd,bkhd->bhqk", q, k) / 4).logsumexp(-1),
        randn(place, 1, 9, 2, 32),
        randn(place, 1, 13, 2, 32),
        roundings=4,
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "x", "weight", "activation", "how"),
    [
        ("conv1d", (8, 11), (8, 8, 4), "silu", {"padding": "same"}),
        (
            "conv2d",
            (2, 16, 7, 6),
            (16, 8, 3, 2),
            None,
            {"stride": (2, 1), "padding": (1, 2), "groups": 2},
        ),
        ("conv3d", (1, 8, 3, 5, 4), (8, 8, 2, 2, 1), None, {"dilation": (1, 2, 1)}),
    ],
)
def test_convolution_has_the_gradients_of_pytorchs(place, name, x, weight, activation, how):
    assert_same_gradients(
        lambda *each: getattr(rt, name)(*each, activation=activation, **how),
        lambda *each: ACTIVATIONS[activation](getattr(functional, name)(*each, **how)),
        *(randn(place, *shape) for shape in (x, weight, weight[:1])),
    )


@pytest.mark.parametrize(
    ("name", "parameters"), [("rms_norm", 1), ("layer_norm", 2), ("layer_norm", 0)]
)
def test_norms_have_the_gradients_of_pytorchs(place, name, parameters):
    assert_same_gradients(
        lambda *each: getattr(rt, name)(*each, eps=0.1),
        lambda x, *rest: getattr(functional, name)(x, (40,), *rest, eps=0.1),
        randn(place, 2, 3, 40),
        *(randn(place, 40) for _ in range(parameters)),
    )


@pytest.mark.parametrize("on", ["meta", None])
def test_bad_calls_are_refused_with_or_without_memory(place, on):
    a = torch.zeros(4, 8, dtype=torch.float16, device=on or place)
    with pytest.raises(ValueError, match=r"gemm: a has shape \(4, 8\) and b has shape \(4, 8\)"):
        rt.gemm(a, a)
    with pytest.raises(ValueError, match='unknown activation "mish"'):
        rt.gemm(a, a.T, activation="mish")
    with pytest.raises(ValueError, match="must be .batch, seq, heads, dim"):
        rt.attention(a, a, a)
    with pytest.raises(ValueError, match="with a stride of 1"):
        rt.conv1d(a[None], a[None], stride=2, padding="same")


def block(x, filters, scale, weight):
    """Every op, on x [batch, 8, seq]."""
    x = rt.conv1d(x, filters, padding=1).mT
    heads = rt.linear(rt.rms_norm(x, scale), weight, activation="swiglu").unflatten(-1, (2, 32))
    return rt.layer_norm(rt.attention(heads, heads, heads, causal=True, window=(6, None)))


def block_inputs(place, length=12):
    shapes = [(2, 8, length), (16, 8, 3), (16,), (128, 16)]
    return [(randn(place, *shape) / 2).detach().requires_grad_() for shape in shapes]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.namespace == "rocke":
            self.calls.append((op, (args, kwargs or {}), result))
        return result


def test_each_shape_function_describes_its_ops_results(place):
    from torch.utils._pytree import tree_leaves, tree_map_only

    with Recorder() as recorder:
        block(*block_inputs(place)).sum().backward()
    assert len({op for op, _, _ in recorder.calls}) == 11
    for op, args, result in recorder.calls:
        args, keywords = tree_map_only(torch.Tensor, lambda each: each.detach().to("meta"), args)
        forms = [
            [t if t is None else (t.shape, t.stride(), t.dtype) for t in tree_leaves(r)]
            for r in (op(*args, **keywords), result)
        ]
        assert forms[0] == forms[1], op


def test_a_mode_sees_calls_that_need_no_gradient(place):
    with torch.no_grad(), Recorder() as recorder:
        block(*block_inputs(place))
    assert len(recorder.calls) == 5


def test_one_compiled_graph_serves_any_length_forward_and_backward(place, compiled):
    traced = compiled(block)
    for length in (12, 20):
        inputs = block_inputs(place, length)
        torch._dynamo.mark_dynamic(inputs[0], 2)
        with torch.compiler.set_stance("default" if length == 12 else "fail_on_recompile"):
            given, wanted = traced(*inputs), block(*inputs)
        assert torch.equal(given, wanted)
        grad = torch.randn_like(given)
        for pair in zip(*(torch.autograd.grad(each, inputs, grad) for each in (given, wanted))):
            assert_near(*pair, roundings=8)


def test_a_tangent_is_never_dropped_silently(place):
    x = randn(place, 2, 40).detach()
    with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        torch.func.jvp(rt.rms_norm, (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.ops.rocke.rms_norm(forward_ad.make_dual(x, x), eps=1e-6)


def test_autocast_chooses_the_type_of_a_product(place):
    x, weight = (randn(place, *shape, dtype=torch.float32) for shape in [(16, 24), (32, 24)])
    with torch.autocast(place.type, torch.float16):
        result = rt.linear(x, weight)
    assert torch.equal(result, rt.linear(x.half(), weight.half()))
    assert torch.autograd.grad(result.sum(), weight)[0].dtype == torch.float32


def test_a_captured_graph_replays_on_new_values(gpu):
    inputs = block_inputs(gpu)
    long = [
        torch.ones(shape, dtype=torch.float16, device=gpu) for shape in [(4, 16384), (16384, 64)]
    ]

    def work():
        return block(*inputs), rt.gemm(*long, alpha=2**-10)

    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):  # with no call before it, so kernels load during the capture
            captured = work()
        for step in range(3):
            inputs[0].normal_()
            long[0].fill_(step)
            graph.replay()
            assert torch.equal(captured[0], work()[0]) and (captured[1] == 16 * step).all()


def test_inductor_captures_the_ops(gpu, compiled):
    traced = compiled(block, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            inputs = [each.detach() for each in block_inputs(gpu)]
            assert torch.equal(traced(*inputs), block(*inputs))
