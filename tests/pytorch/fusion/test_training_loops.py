"""What a training loop puts around a compiled graph, and which results get a gradient at all."""

import copy

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch import distributed, nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from helpers.fusion import Compiled, learned, normal, trained  # noqa: E402

SHAPES = (8, 16), (16, 16), (16, 16)


@pytest.fixture
def args(place):
    torch.compiler.reset()
    return learned(place, *SHAPES, dtype=torch.float32)


def block(x, up, down):
    return x + F.linear(F.gelu(F.linear(x, up)), down)


def _untouched_under_no_grad(x, first, second):
    y = F.linear(x, first)
    with torch.no_grad():
        y = y.contiguous()
    return F.linear(y, second)


def _written_to_an_input(x, first, second, buffer):
    buffer[:4] = x[:4]
    return F.linear(buffer.detach(), first) + F.linear(buffer, second).sin()


def _taught(x, student, teacher):
    x = x.detach()
    with torch.no_grad():
        target = F.linear(F.layer_norm(F.linear(x, teacher), (16,)), teacher).tanh()
    return F.linear(x, student) - target


@pytest.mark.parametrize(
    "function",
    [
        _untouched_under_no_grad,
        _taught,
        lambda x, used, unused: F.linear(x, used) * F.linear(x, unused).detach(),
    ],
    ids=["no_grad", "teacher", "detached head"],
)
def test_just_the_same_arguments_get_a_gradient(args, function):
    assert trained(function, *args).fused


def test_a_frozen_sum_stays_frozen_in_a_trained_norm(args):
    def layer(x, y, gain, frozen):
        total = x + y
        return F.layer_norm(total, (16,), gain), F.linear(total, frozen).tanh(), total

    x, y, gain, frozen = normal(args[0].device, (8, 16), (8, 16), (16,), (16, 16))
    compiled = trained(layer, x, y, gain.requires_grad_(), frozen)
    assert "layer_norm: residual" in compiled.fused
    assert [t.requires_grad for t in compiled.compiled(x, y, gain, frozen)] == [True, False, False]


def same_gradients(call, function, args):
    """`call` is given the function, compiled or not, and the arguments."""
    compiled = Compiled(function)
    found = []
    for each in (compiled.compiled, function):
        leaves = [t.detach().requires_grad_() for t in args]
        call(each, *leaves).sum().backward()
        found.append([t.grad for t in leaves])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert compiled.fused


def test_an_input_gets_a_gradient_by_being_written(args):
    same_gradients(lambda f, x, *rest: f(x, *rest, torch.ones_like(x)), _written_to_an_input, args)


def test_a_write_may_be_all_that_a_graph_records(args):
    def fill(buffer, x, frozen):
        buffer[:] = x
        return F.linear(frozen, frozen)

    def call(function, x, frozen):
        function(buffer := torch.zeros_like(x), x, frozen.detach())
        return buffer

    same_gradients(call, fill, args[:2])


def test_a_block_is_first_compiled_within_a_checkpoint(args):
    same_gradients(lambda *call: checkpoint(*call, use_reentrant=False), block, args)


@pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")
def test_anomaly_detection_sees_no_fake_tensor(args):
    with torch.autograd.set_detect_anomaly(True):
        assert trained(block, *args).fused


class _Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


@pytest.mark.skipif(not distributed.is_available(), reason="PyTorch lacks torch.distributed")
def test_each_bucket_of_a_data_parallel_model_is_fused(args, tmp_path, monkeypatch):
    x = args[0].detach()
    plain = _Layers().to(x.device)
    monkeypatch.setattr(distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 1000)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        shared = nn.parallel.DistributedDataParallel(copy.deepcopy(plain), bucket_cap_mb=0.001)
        compiled = Compiled(shared)
        for model in (compiled.compiled, plain):
            model(x).sum().backward()
    finally:
        distributed.destroy_process_group()
    assert len(compiled.reports) > 1 and all(each.fused for each in compiled.reports)
    found = [[each.grad for each in model.parameters()] for model in (shared, plain)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
