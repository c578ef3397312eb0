"""A call of rocke.ops like an earlier one is run by native code, and behaves as the first did."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import rocke  # noqa: E402
from rocke import _invoke, ops  # noqa: E402

pytestmark = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"),
    reason="this PyTorch has no DLPack exchange table",
)


def whole(place, *shape):
    return torch.randint(-3, 4, shape).to(place, torch.float16)


@pytest.fixture
def a_b(place, where):
    a, b = whole(place, 8, 64), whole(place, 64, 16)
    ops.gemm(a, b, **where)
    return a, b


@pytest.mark.parametrize("options", [{}, {"out_dtype": torch.float32}, {"split_k": 2}])
def test_a_repeated_call_reads_its_own_tensors_with_no_python(place, where, options, monkeypatch):
    for _ in range(3):
        a, b = whole(place, 8, 256), whole(place, 256, 16)
        result = ops.gemm(a, b, **options, **where)
        assert torch.equal(result, (a.float() @ b.float()).to(options.get("out_dtype", a.dtype)))
        monkeypatch.setattr(_invoke, "Call", None)
    result.resize_(1000)  # its storage is PyTorch's own


def test_a_repeated_call_gives_every_result(place, where, monkeypatch):
    x, residual = whole(place, 4, 64), whole(place, 4, 64)
    first = ops.rms_norm(x, residual=residual, **where)
    monkeypatch.setattr(_invoke, "Call", None)
    second = ops.rms_norm(x, residual=residual, **where)
    assert len(second) == 2 and all(map(torch.equal, first, second))


def test_other_options_strides_and_offsets_get_their_own_plans(place, where, a_b):
    a, b = a_b
    shifted = whole(place, 8 * 64 + 1)[1:].view(8, 64)
    for _ in range(2):
        assert torch.equal(ops.gemm(a, b, alpha=2, **where), 2 * a @ b)
        assert torch.equal(ops.gemm(a, b.T.contiguous().T, **where), a @ b)
        assert torch.equal(ops.gemm(shifted, b, **where), shifted @ b)


def test_a_repeated_call_still_warns_and_refuses(place, where, a_b):
    a, b = a_b
    with pytest.warns(UserWarning, match="b requires a gradient"):
        ops.gemm(a, torch.nn.Parameter(b), **where)
    with pytest.raises(ValueError, match="cannot use a: it is a lazily negated"):
        ops.gemm(torch._neg_view(a), b, **where)
    with pytest.raises(TypeError, match="cannot use a"):
        ops.gemm(a.to("meta"), b, **where)
    with pytest.raises((TypeError, ValueError), match="b is (from numpy|on the host)"):
        ops.gemm(a, b.cpu().numpy(), **where)
    with pytest.raises(TypeError, match="config and codegen are strings"):
        ops.gemm(a, b, config=3, **where)
    with pytest.raises(TypeError, match="alpha must be a real number"):
        ops.gemm(a, b, alpha="2", **where)
    with pytest.raises(ValueError, match="unknown device"):
        ops.gemm(a, b, device="tpu")
    ops.gemm(a, b, out=whole(place, 8, 16), **where)
    with pytest.raises(ValueError, match="out shares memory with b"):
        ops.gemm(a, b, out=b[:8], **where)


def test_a_repeated_call_can_be_explained_and_does_not_run(place, where, a_b):
    out = ops.gemm(*a_b, out=whole(place, 8, 16), **where).zero_()
    assert ops.explain(ops.gemm, *a_b, out=out, **where).written == ["out"]
    assert not out.any()


def test_gpu_tensors_are_not_moved_to_another_device(gpu, a_b):
    with pytest.raises(ValueError, match="leave out device="):
        ops.gemm(*a_b, device="emu:gfx942")
    with pytest.raises(ValueError, match="b is on the host"):
        ops.gemm(a_b[0], a_b[1].cpu())
    assert torch.equal(ops.gemm(*a_b, device=rocke.device(gpu)), a_b[0] @ a_b[1])


def test_a_repeated_call_runs_on_the_current_stream(gpu, a_b):
    a, b = a_b
    late = torch.zeros_like(a)
    torch.cuda.synchronize(gpu)
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        torch.cuda._sleep(50_000_000)
        result = ops.gemm(late.copy_(a), b)
    torch.cuda.synchronize(gpu)
    assert torch.equal(result, a @ b)
