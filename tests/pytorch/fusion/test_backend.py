"""torch.compile(backend="rocke") as a whole: sizes, modes, options and what it leaves."""

from importlib import import_module

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import rocke.lang as rk  # noqa: E402
import rocke.torch  # noqa: E402
from helpers.fusion import Compiled, checked, normal  # noqa: E402
from rocke.torch._fusion import fuse  # noqa: E402


def block(x, gain, qkv, up, down):
    q, k, v = (F.rms_norm(x, (32,), gain) @ qkv).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
    rows = torch.arange(x.shape[1], device=x.device)
    seen = (rows <= rows[:, None]) & (rows > rows[:, None] - 4)
    x = x + F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)
    return x + (F.silu(x @ up) * (x @ qkv[:, :48])) @ down


def weights(place):
    return normal(place, (32,), (32, 96), (32, 48), (48, 32))


@pytest.mark.parametrize("rest", ["eager", "inductor"])
def test_one_graph_serves_every_batch_and_length(rest, place):
    compiled, own = Compiled(block, rest, fullgraph=True), weights(place)
    for sizes in ((3, 7), (2, 19), (5, 2)):
        (x,) = normal(place, (*sizes, 32))
        for axis in (0, 1):
            torch._dynamo.mark_dynamic(x, axis)
        compiled.check(x, *own)
    assert len(compiled.reports) == 1
    assert compiled.fused == [
        "attention: causal, window=[3, -1]",
        "gemm: activation=swiglu",
        "gemm: norm_weight, norm=rms",
        "gemm: residual",
    ]


def test_inductor_compiles_a_long_chain_of_residuals_before_an_op_that_is_new_to_it(place):
    def deep(x, w):
        for _ in range(48):
            x = x + x @ w
        return torch.ops.rocke.softmax(x)

    x, w = normal(place, (4, 16), (16, 16), dtype=torch.float32)
    import_module("torch._inductor.lowering").lowerings.pop(torch.ops.rocke.softmax.default, None)
    compiled = Compiled(deep, "inductor", fullgraph=True)
    wanted = (x @ torch.linalg.matrix_power(w / 32 + torch.eye(16, device=place), 48)).softmax(-1)
    torch.testing.assert_close(compiled(x, w / 32), wanted)
    assert compiled.fused == ["gemm: residual"] * 48 + ["softmax"]


def test_an_epilogue_takes_one_line_of_a_graph_as_inductors_comments_need(place, where):
    @rk.kernel
    def doubled(x, row, column):
        return x * 2.0

    text, nodes = doubled.as_epilogue(0), []

    def program(x, w):
        return rocke.ops.gemm((x @ w).tanh(), w, epilogue=text, **where)

    def fused(module, inputs):
        traced = make_fx(module, tracing_mode="fake")(*inputs)
        fuse(traced)
        nodes.extend(node for node in traced.graph.nodes if "epilogue" in node.kwargs)
        return traced

    x, w = normal(place, (4, 16), (16, 16), dtype=torch.float32)
    given = torch.compile(program, backend=fused, fullgraph=True)(x, w)
    torch.testing.assert_close(given, (x @ w).tanh() @ w * 2)
    assert [len(node.format_node().splitlines()) for node in nodes] == [1, 1]


def test_a_float_that_changes_is_followed(place):
    def scaled(x, w, eps, factor):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) @ w * factor

    compiled, tensors = Compiled(scaled, dynamic=True), normal(place, (2, 3, 16), (16, 16))
    for numbers in ((0.5, 2.0), (3.0, 2.0), (3.0, -1.5)):
        assert compiled.check(*tensors, *numbers).fused


def test_sizes_that_depend_on_data_leave_the_rest_fused(place):
    def picked(x, w):
        y = F.relu(x @ w)
        return y[x[..., 0] > 0] @ w

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        done = checked(picked, *normal(place, (2, 9, 16), (16, 16)))
    assert done.fused == ["gemm: activation=relu"] and "size that data sets" in done.left["mm"]


def test_autocast_chooses_the_types(place):
    def mixed(x, w):
        with torch.autocast(x.device.type, enabled=False):
            exact = (x.double() @ w.double()).float() @ w
        return F.relu(x @ w), exact

    x, w = normal(place, (2, 3, 16), (16, 16), dtype=torch.float32)
    compiled = Compiled(mixed)
    with torch.autocast(place.type, torch.bfloat16):
        (narrow, exact), wanted = compiled(x, w), mixed(x, w)
    torch.testing.assert_close(narrow, wanted[0])
    torch.testing.assert_close(exact, wanted[1])
    assert compiled.fused == ["gemm", "gemm: activation=relu"]


def test_training_and_inference_get_graphs_of_their_own(place):
    layer, x = torch.nn.Linear(16, 8).to(place), torch.randn(4, 16, device=place)
    compiled = Compiled(layer)
    compiled.compiled(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(8, 16))
    assert not compiled(x).requires_grad
    assert len(compiled.reports) == 2 and compiled.fused == ["gemm: bias"]


def test_inference_mode_is_fused_too(place):
    with torch.inference_mode():
        assert len(checked(block, *normal(place, (2, 5, 32)), *weights(place)).fused) == 4


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_pytorchs_own_encoder_layer_is_taken_apart(norm_first, activation, place):
    how = {"activation": activation, "norm_first": norm_first, "batch_first": True}
    layer = (
        torch.nn.TransformerEncoderLayer(32, 2, 48, **how).to(place).eval().requires_grad_(False)
    )
    for each in layer.parameters():
        each += torch.randn_like(each) / 8
    x, places = torch.randn(2, 5, 32, device=place), torch.arange(5, device=place)
    masks = {"src_key_padding_mask": torch.stack((places > 4, places > 2))}
    if norm_first:
        masks["src_mask"] = places > places[:, None]
    compiled = Compiled(lambda x: layer(x, **masks))
    # On a GPU, PyTorch's may take GELU's tanh form.
    torch.testing.assert_close(compiled(x), layer(x, **masks), atol=3e-3, rtol=0)
    assert [each[:4] for each in compiled.fused].count("gemm") == 4
    assert "attention: bias" in compiled.fused


def test_the_report_prints_what_was_fused_and_why_the_rest_was_not(place, capsys):
    def program(x, w):
        return F.layer_norm(F.relu(x @ w), (3, 16)).cumsum(0)

    compiled = torch.compile(program, backend="rocke", options={"rest": "eager", "report": True})
    compiled(*normal(place, (2, 3, 16), (16, 16)))
    assert capsys.readouterr().out.splitlines() == [
        "On rocke: 1 ops",
        "    1  gemm [6,16] [16,16] with activation=relu",
        "Left to PyTorch: 2 ops",
        "       1 native_layer_norm: it is over more than the last axis",
        "       1 cumsum: no pattern takes them",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rest": "triton"}, "rest is"),
        ({"report": "yes"}, "report is"),
        ({"fuse": True}, "fuse is no option"),
        ({"rest": "eager", "max_autotune": True}, "max_autotune is for Inductor"),
    ],
)
def test_a_wrong_option_is_refused_by_name(options, message, place):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(lambda x: x @ x, backend="rocke", options=options)(torch.ones(4, 4))


def test_a_captured_graph_keeps_no_copy_of_the_weights(gpu):
    layers = [torch.nn.Linear(4096, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 4096)]
    model = torch.nn.Sequential(*layers).to(gpu, torch.bfloat16)
    x = torch.randn(8, 4096).to(gpu, torch.bfloat16)
    compiled = torch.compile(model, backend="rocke", mode="reduce-overhead")
    with torch.no_grad():
        wanted = model(x)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for _ in range(4):
            torch.testing.assert_close(compiled(x), wanted, atol=0.02, rtol=0.02)
    with torch.profiler.profile() as profile, torch.no_grad():
        compiled(x)
    assert any("GraphLaunch" in event.name for event in profile.events())
    assert torch.cuda.max_memory_allocated() - before < 1.5 * model[0].weight.nbytes
