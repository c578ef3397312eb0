"""Autograd notices each write that rocke makes to a tensor."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch.autograd import forward_ad  # noqa: E402

import rocke  # noqa: E402
import rocke.lang as rk  # noqa: E402
from rocke import ops  # noqa: E402
from rocke.runtime.launcher import KernelLauncher, LaunchConfig  # noqa: E402

IN_PLACE = "modified by an inplace operation"


@rk.kernel
def double(x: rk.Tensor[1], y: rk.Tensor[1]):
    for at in rk.tiles(y.shape, 256):
        y.store(at, x.load(at, 256) * 2)


@rk.kernel
def count(x: rk.Tensor[1], total: rk.Tensor[1]):
    for at in rk.tiles(x.shape, 256):
        part = x.load(at, 256).sum()
        if rk.thread_id() == 0:
            total.atomic_add(0, part)


def saving(tensor):
    """A result whose gradient needs the tensor as it is now."""
    return (torch.ones_like(tensor, requires_grad=True) * tensor).sum()


def test_an_out_that_autograd_saved_is_noticed(place, where):
    for _ in range(2):  # the second call is a repeated one
        w = torch.ones(1, device=place, requires_grad=True)
        x = torch.full((1,), 2.0, device=place)
        y = (w * x).sum()
        ops.add(x, 5.0, out=x, **where)
        with pytest.raises(RuntimeError, match=IN_PLACE):
            y.backward()


def writers(place):
    """A function, its tensors by name, and the names of those that it writes."""

    def ones(*shape, dtype=torch.float16):
        return torch.ones(shape, dtype=dtype, device=place)

    def whole(*values):
        return torch.tensor(values, dtype=torch.int32, device=place)

    def each(names, *shape, **how):
        return {name: ones(*shape, **how) for name in names.split()}

    wide = {"dtype": torch.float32}
    pages = {"block_table": whole([0]), "cu_seqlens_q": whole(0, 2), "seqlens_k": whole(2)}
    return {
        "gemm": (ops.gemm, each("a b out", 16, 16), "out"),
        "rms_norm": (ops.rms_norm, each("x residual residual_out", 2, 32), "residual_out"),
        "append_kv": (
            ops.append_kv,
            each("k v", 2, 1, 32) | each("k_cache v_cache", 1, 16, 1, 32) | pages,
            "k_cache v_cache",
        ),
        "attention_backward": (
            ops.attention_backward,
            each("dout q k v out dq dk", 1, 4, 1, 32) | {"lse": ones(1, 1, 4, **wide)},
            "dq dk",
        ),
        "gated_delta_step": (
            ops.gated_delta_step,
            each("q k v", 1, 1, 32) | each("g beta", 1, 1) | {"state": ones(1, 1, 32, 32, **wide)},
            "state",
        ),
        "store": (double, each("x y", 8), "y"),
        "atomic": (count, each("x total", 8, **wide), "total"),
    }


WRITERS = list(writers("meta"))


@pytest.mark.parametrize("name", WRITERS)
def test_just_the_written_tensors_get_a_new_version(place, where, name):
    function, tensors, written = writers(place)[name]
    for _ in range(2):
        before = {key: each._version for key, each in tensors.items()}
        function(**tensors, **where)
        assert {key for key in before if tensors[key]._version > before[key]} == {*written.split()}


@pytest.mark.filterwarnings("ignore:.*requires a gradient")
@pytest.mark.parametrize("name", WRITERS)
def test_a_tensor_with_a_gradient_is_not_overwritten(place, where, name):
    function, tensors, written = writers(place)[name]
    function(**tensors, **where)
    key = written.split()[0]
    tensors[key] = torch.full_like(tensors[key], 3, requires_grad=True) * 1
    with pytest.raises(ValueError, match=f"{key}: it requires a gradient"):
        function(**tensors, **where)
    assert (tensors[key] == 3).all()
    with torch.no_grad():
        function(**tensors, **where)
    assert tensors[key]._version > 0


def test_a_write_through_a_view_is_noticed_and_one_in_inference_mode_runs(place, where):
    x = torch.ones(2, 8, device=place)
    result = saving(x)
    ops.relu(x[0], out=x[1].detach(), **where)
    with pytest.raises(RuntimeError, match=IN_PLACE):
        result.backward()
    with torch.inference_mode():
        y = torch.ones(8, device=place)
        for _ in range(2):
            ops.add(y, 1.0, out=y, **where)
    assert (y == 3).all()


def test_a_refused_call_writes_nothing(place, where):
    a, out = torch.ones(2, 16, 16, dtype=torch.float16, device=place)
    ops.gemm(a, a, out=out, **where)
    result = saving(a)
    with pytest.raises(ValueError, match="shares memory"):
        ops.gemm(a, a, out=a, **where)
    result.backward()


@pytest.fixture
def launches(place, where):
    """Two ways to launch a binary that sets the first 64 elements of a tensor to 7."""
    device = rocke.device(where.get("device", place))
    builder = rocke.IRBuilder("sevens")
    pointer = builder.param("x", rocke.PtrType(rocke.F32, "global"))
    builder.global_store(pointer, builder.thread_id_x(), builder.const_f32(7.0))
    artifact = rocke.compile_kernel(builder.kernel, arch=device.arch)
    kernel = device.load(artifact.hsaco)[artifact.kernel_name]
    launcher = KernelLauncher.from_artifact(artifact, device=device)
    return [
        lambda x: kernel.launch(1, 64, [x]),
        lambda x: launcher({"x": x}, config=LaunchConfig()),
    ]


def test_each_tensor_of_a_plain_launch_counts_as_written(place, launches):
    for launch in launches:
        x = torch.ones(64, device=place)
        result = saving(x)
        launch(x.data)
        assert x._version == 0
        launch(x)
        assert (x == 7).all()
        with pytest.raises(RuntimeError, match=IN_PLACE):
            result.backward()


def test_an_autograd_function_answers_for_its_own_launches(place, launches):
    table = torch.ones(64, device=place)

    class Launching(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            launches[0](table)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            launches[1](table)
            return grad

    Launching.apply(saving(table)).backward()
    assert table._version == 0


def test_a_tangent_or_a_learned_option_is_not_dropped_silently(place, where):
    x = torch.ones(16, 16, dtype=torch.float16, device=place)
    ops.gemm(x, x, alpha=2.0, **where)
    with pytest.warns(UserWarning, match="alpha requires a gradient"):
        result = ops.gemm(x, x, alpha=torch.tensor(2.0, requires_grad=True), **where)
    assert (result == 32).all()
    with forward_ad.dual_level(), pytest.raises(ValueError, match="b: it has a forward-mode"):
        ops.gemm(x, forward_ad.make_dual(x, x), alpha=2.0, **where)
