"""rocke.ops and kernels inside a function that PyTorch compiles or traces."""

import subprocess
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

import rocke.lang as rk  # noqa: E402
import rocke.torch as rt  # noqa: E402
from rocke import ops  # noqa: E402

FIRST_CALL = """
import sys, torch
from rocke import ops
where = {"device": sys.argv[2]} if sys.argv[1] == "cpu" else {}
x = torch.linspace(-2, 2, 8, device=sys.argv[1])
result = torch.compile(lambda x: ops.silu(x * 2, **where) + 1, backend="aot_eager")(x)
torch.testing.assert_close(result, torch.nn.functional.silu(x * 2) + 1)
"""


def test_the_first_call_of_a_process_may_be_a_compiled_one(place):
    command = [sys.executable, "-W", "error:Dynamo", "-c", FIRST_CALL]
    subprocess.run([*command, str(place), "emu:gfx942"], check=True)


def test_ops_and_kernels_give_their_results_between_graphs(place, where, compiled):
    @rk.kernel
    def scale(x: rk.Tensor[2], out: rk.Tensor[2], by: float):
        for at in rk.tiles(out.shape, (16, 16)):
            out.store(at, x.load(at, (16, 16)) * by)

    def function(x, total, by):
        before, doubled = total + 1, x * 2
        ops.add(total, doubled, out=total, **where)
        scale(doubled, scaled := torch.empty_like(x), by, **where)
        ops.relu(scaled[1:], out=doubled[1:], **where)
        product = ops.gemm(ops.transpose(x, **where), doubled, alpha=by, **where)
        return before + total + scaled + doubled, ops.sum(product, **where) + 1

    traced = compiled(function, fullgraph=False)
    for rows, by in [(4, 2.0), (4, 2.0), (6, 3.0)]:
        x = torch.randint(-3, 4, (rows, 16)).to(place, torch.float16)
        ours, theirs = torch.ones_like(x), torch.ones_like(x)
        given, wanted = traced(x, ours, by), function(x, theirs, by)
        assert all(map(torch.equal, (*given, ours), (*wanted, 1 + x * 2)))


def test_ops_stay_in_one_graph_of_any_size_and_write_where_they_are_told(place, where, compiled):
    def function(x, total, by):
        before, doubled = total + 1, x * 2
        ops.add(total, doubled, out=total, **where)
        ops.relu(ops.mul(x, by, **where)[1:], out=doubled[1:], **where)
        product = ops.gemm(ops.transpose(x, **where), doubled, scale_a=by, **where)
        norm, _ = ops.rms_norm(x, residual=doubled, residual_out=doubled, **where)
        sums = ops.sum(product, out_dtype="f32", **where)
        return before + total, doubled, norm, sums, *ops.topk_softmax(x, 2, **where)

    traced = compiled(function)
    for rows, by, stance in [
        (4, 2.0, "default"),
        (7, 2.0, "fail_on_recompile"),
        (5, 3.0, "default"),
    ]:
        x = torch.randint(-3, 4, (rows, 16)).to(place, torch.float16)
        ours, theirs = torch.ones_like(x), torch.ones_like(x)
        for each in (x, ours):
            torch._dynamo.mark_dynamic(each, 0)
        with torch.compiler.set_stance(stance):
            given = traced(x, ours, by)
        assert all(map(torch.equal, (*given, ours), (*function(x, theirs, by), 1 + x * 2)))


def test_a_compiled_call_updates_a_state(place, where, compiled):
    def steps(x, gate, state):
        return [ops.gated_delta_step(x, x, x, -gate, gate, state, **where) for _ in range(2)]

    x, gate = torch.randn(2, 1, 16, device=place), torch.rand(2, 1, device=place)
    ours, theirs = (torch.ones(2, 1, 16, 16, device=place) for _ in range(2))
    given, wanted = compiled(steps)(x, gate, ours), steps(x, gate, theirs)
    assert all(map(torch.equal, (*given, ours), (*wanted, theirs))) and not torch.equal(*given)


def test_a_compiled_call_that_gives_nothing_still_writes(place, where, compiled):
    def append(k, caches, *paging):
        return ops.append_kv(k, k * 2, caches[0], caches[1], *paging, **where)

    k, caches = (torch.ones(shape).half().to(place) for shape in [(2, 1, 32), (2, 1, 16, 1, 32)])
    paging = (torch.tensor(each, dtype=torch.int32, device=place) for each in ([[0]], [0, 2], [2]))
    assert compiled(append)(k, caches.zero_(), *paging) is None
    assert caches.sum((1, 2, 3, 4)).tolist() == [64, 128]


def test_a_compiled_call_takes_none_wherever_an_eager_one_does(place, where, compiled):
    def function(x, q):
        return (
            ops.argmax(x, None, **where),
            ops.argmax(x, **where),
            ops.sum(x, axis=None, **where),
            ops.gemm(x, x.T, bias=None, config=None, **where),
            ops.rms_norm(x, None, **where),
            ops.attention(q, q, q, window=(None, 0), **where),
        )

    x, q = torch.randn(8, 32).half().to(place), torch.randn(1, 4, 1, 32).half().to(place)
    given = compiled(function)(x, q)
    assert all(map(torch.equal, given, function(x, q)))
    assert torch.equal(given[0], x.argmax()) and torch.equal(given[1], x.argmax(-1))
    assert torch.equal(torch.ops.rocke.argmax(x), x.argmax())


def test_a_compiled_call_takes_a_format_that_pytorch_names_otherwise(place, where, compiled):
    def product(a, b):
        return ops.gemm(a, b, b_format="fp4", **where)

    a, b = torch.randn(8, 64).half().to(place), torch.randint(256, (32, 16)).byte().to(place)
    assert torch.equal(compiled(product)(a, b), product(a, b))


def test_a_compiled_call_treats_gradients_as_an_eager_one_does(place, where, compiled):
    x = torch.ones(2, 32, device=place, requires_grad=True)
    with pytest.warns(UserWarning, match="x requires a gradient, but rocke's result will have"):
        assert not compiled(lambda x: ops.rms_norm(x, **where))(x).requires_grad
    with pytest.warns(match="out requires a gradient, which"), pytest.raises(RuntimeError):
        compiled(lambda x: ops.silu(x.detach(), out=x * 2, **where))(x)


def test_a_wrong_call_gives_its_own_error_where_the_graph_may_end(place, where, compiled):
    with pytest.warns(match="wrong call"), pytest.raises(Exception, match="gemm: a has shape"):
        compiled(lambda x: ops.gemm(x, x, **where), fullgraph=False)(torch.ones(2, 8, device=place))


def test_an_argument_that_no_graph_holds_ends_the_graph(place, where, compiled):
    def function(x):
        return ops.cast(x * 2, np.float16, **where)

    x = torch.ones(8, device=place)
    with pytest.raises(Exception, match="pass only tensors, numbers, strings"):
        compiled(function)(x)
    assert torch.equal(compiled(function, fullgraph=False)(x), function(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda function, x: make_fx(function)(x)])
def test_a_trace_never_leaves_a_kernel_out(place, where, trace):
    x, other = torch.randn(2, 4, 32, device=place)
    ops.rms_norm(x, **where)
    with pytest.raises(RuntimeError, match="would leave this kernel out"):
        trace(lambda x: ops.rms_norm(x, **where), x)
    assert torch.equal(trace(lambda x: rt.rms_norm(x), x)(other), rt.rms_norm(other))
