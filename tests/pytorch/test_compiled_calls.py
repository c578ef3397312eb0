"""rocke.ops and kernels inside a function that PyTorch compiles or traces."""

import subprocess
import sys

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


def test_a_demand_for_one_graph_is_told_the_way(place, where, compiled):
    with pytest.raises(Exception, match="use the ops of rocke.torch"):
        compiled(lambda x: ops.silu(x * 2, **where))(torch.ones(8, device=place))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda function, x: make_fx(function)(x)])
def test_a_trace_never_leaves_a_kernel_out(place, where, trace):
    x, other = torch.randn(2, 4, 32, device=place)
    ops.rms_norm(x, **where)
    with pytest.raises(RuntimeError, match="would leave this kernel out"):
        trace(lambda x: ops.rms_norm(x, **where), x)
    assert torch.equal(trace(lambda x: rt.rms_norm(x), x)(other), rt.rms_norm(other))
