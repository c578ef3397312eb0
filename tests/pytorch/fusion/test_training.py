"""Graphs that record gradients."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch.nn import functional as F  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from helpers.fusion import Compiled, learned, normal, trained  # noqa: E402


def gated(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


GATED = (2, 9, 24), (40, 24), (40, 24), (24, 40)


def test_three_products_of_one_input_are_one_in_both_passes(place):
    def project(x, q, k, v, bias):
        return F.linear(x, q).sin() + F.linear(x, k, bias).cos() * F.linear(x, v)

    args = learned(place, (2, 9, 24), (16, 24), (16, 24), (16, 24), (16,))
    args[3].requires_grad_(False)
    assert len(trained(project, *args).fused) <= 2


def test_an_mlp_keeps_only_its_activations_argument(place):
    args = learned(place, *GATED, dtype=torch.bfloat16)
    compiled = trained(gated, *args)
    assert [each.partition(":")[0] for each in compiled.fused] == ["gemm_activation", "mlp_down"]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), lambda t: t):
        compiled.compiled(*args)
    assert 18 * 80 in kept and 18 * 40 not in kept


def test_a_fusion_with_no_gradient_is_made_only_where_none_is_needed(place):
    def layers(x, first, second):
        return F.linear(F.linear(x, first).tanh() * 3, second).add(x).tanh()

    x, first, second = normal(place, (8, 16), (16, 16), (16, 16))
    compiled = trained(layers, x, first, second.requires_grad_())
    assert compiled.fused == ["gemm: epilogue", "gemm: residual"]


def test_a_wider_result_is_left_so_that_the_backward_products_stay_narrow(place):
    x, w = learned(place, (8, 16), (16, 16), dtype=torch.bfloat16)
    assert trained(lambda x, w: F.linear(x, w).to(torch.float32) * 2, x, w).fused == ["gemm"]


def _under_no_grad(x, w):
    with torch.no_grad():
        y = F.linear(x, w)
    return F.linear(x, w) * y


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -3 * grad


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(x.detach(), w) + F.linear(x, w).sin(),
        lambda x, w: F.linear(x, w).detach() + x,
        lambda x, w: F.linear(x, w.data) + F.linear(x, w.detach()) * w[0],
        lambda x, w: F.relu(_Reversed.apply(F.linear(x, w))) + x,
        lambda x, w: F.linear(x, w).mul_(2).add_(x),
        _under_no_grad,
    ],
    ids=["detached input", "detached result", "data", "custom function", "in place", "no_grad"],
)
def test_what_only_changes_gradients_survives(place, function):
    assert trained(function, *learned(place, (8, 16), (16, 16), dtype=torch.float32)).fused


def _hooked(x, w):
    y = F.linear(x, w)
    y.register_hook(lambda grad: grad * 5)
    return y + x


def _clipped(x, w):
    with torch.no_grad():
        w.clamp_(-0.1, 0.1)
    return F.linear(x, w)


@pytest.mark.filterwarnings("ignore:rocke leaves a whole graph")  # as it does in some releases
def test_a_hook_on_a_tensor_runs(place):
    Compiled(_hooked).check_gradients(*learned(place, (8, 16), (16, 16), dtype=torch.float32))


def test_a_graph_that_a_trace_would_change_stays_pytorchs_and_says_so(place):
    with pytest.warns(match="writes to a tensor that needs a gradient"):
        compiled = trained(_clipped, *learned(place, (8, 16), (16, 16), dtype=torch.float32))
    assert not compiled.fused


def test_an_input_that_is_no_leaf_may_be_written(place):
    def step(x, w):
        x += F.linear(x + 1, w)
        return x.sin()

    x, w = learned(place, (8, 16), (16, 16), dtype=torch.float32)
    compiled = Compiled(step)
    found = [torch.autograd.grad(f(x * 2, w).sum(), (x, w)) for f in (step, compiled.compiled)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert compiled.fused


def test_a_result_that_only_rockes_op_keeps_may_be_written(place):
    def attend(q, k, v):
        out = (q @ k.mT).softmax(-1) @ v
        out[:, :, 0] = 0
        return out

    (op,) = trained(attend, *learned(place, *[(1, 2, 5, 16)] * 3)).fused
    assert op.startswith("attention")


def test_a_checkpoint_is_fused_within_and_keeps_nothing(place):
    def block(*args):
        return checkpoint(gated, *args, use_reentrant=False).sin()

    args = learned(place, *GATED)
    compiled, kept = trained(block, *args), []
    assert len(compiled.fused) == 2
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), lambda t: t):
        compiled.compiled(*args)
    assert not {18 * 80, 18 * 40} & {*kept}


def test_autocast_gives_float32_weights_their_gradients(place):
    def block(*args):
        with torch.autocast(place.type, torch.bfloat16):
            return gated(*args)

    args = learned(place, *GATED, dtype=torch.float32)
    compiled = Compiled(block, fullgraph=True)
    ours, theirs = (torch.autograd.grad(f(*args).sum(), args) for f in (compiled.compiled, gated))
    assert len(compiled.fused) == 2
    for given, wanted in zip(ours, theirs):
        torch.testing.assert_close(given, wanted, rtol=0, atol=0.03 * wanted.abs().max().item())


def test_one_graph_trains_at_every_size(place):
    compiled = Compiled(gated, dynamic=True, fullgraph=True)
    for shape in ((2, 9, 24), (3, 5, 24)):
        compiled.check_gradients(*learned(place, shape, *GATED[1:]))
    assert len(compiled.reports) == 1 and len(compiled.fused) == 2


def test_a_convolution_before_a_batch_norm_trains(place):
    def layer(x, w, gain):
        return F.batch_norm(F.conv2d(x, w, padding=1), None, None, gain, training=True).sin()

    x, w, gain = learned(place, (2, 8, 6, 6), (8, 8, 3, 3), (8,))
    assert trained(layer, x, w, gain).fused == ["conv2d: padding=[1, 1]"]


@pytest.mark.parametrize("rest", ["eager", "inductor"])
def test_a_residuals_gradient_is_added_by_the_kernel_before_it(place, rest):
    if rest == "inductor" and place.type == "cpu":
        pytest.skip("Inductor is slow to build for the CPU")

    def block(x, gain, w):
        return x + F.linear(F.rms_norm(x, (24,), gain, 1e-6), w)

    args = learned(place, (2, 9, 24), (24,), (24, 24))
    out = trained(block, *args, rest=rest).compiled(*args)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(out, args, torch.ones_like(out))
    names = [each.name for each in profile.events()]
    assert "rocke::rms_norm_backward" in names
    assert not [name for name in names if name == "aten::add" or "fused_add" in name]
