"""rocke.batch_invariant() reaches an op through PyTorch's dispatcher and through compiled code."""

import pytest

import rocke

torch = pytest.importorskip("torch", exc_type=ImportError)
pytest.importorskip("rocke.torch")


def test_a_compiled_function_follows_the_mode_of_each_call(place, where, compiled):
    a = torch.randn(2, 4096, device=place).bfloat16()
    b = torch.randn(16, 4096, device=place).bfloat16().T

    def product(a, b):
        return rocke.ops.gemm(a, b, split_k=2, **where)

    traced = compiled(product)
    usual = traced(a, b)
    with rocke.batch_invariant(), pytest.raises(ValueError, match="K is not split"):
        traced(a, b)
    assert torch.equal(traced(a, b), usual)


def test_a_function_that_is_traced_in_the_mode_does_not_keep_it(place, where, compiled):
    a = torch.randn(2, 32768, device=place).bfloat16()
    b = torch.randn(16, 32768, device=place).bfloat16().T

    def product(a, b):
        return rocke.ops.gemm(a, b, out_dtype=torch.float32, **where)

    traced = compiled(product)
    with rocke.batch_invariant():
        invariant = traced(a, b)
        assert torch.equal(invariant, product(a, b))
    assert torch.equal(traced(a, b), product(a, b))
    assert not torch.equal(traced(a, b), invariant)
