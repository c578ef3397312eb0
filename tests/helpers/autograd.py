"""Comparing a function and its gradients with a float64 one."""

import torch


def randn(place, *shape, dtype=torch.float16):
    return torch.randn(shape).to(place, dtype).requires_grad_()


def assert_near(given, exact, roundings=2):
    """Within a few roundings, to the type of `given`, of the largest element."""
    assert given.shape == exact.shape
    bound = roundings * torch.finfo(given.dtype).eps * exact.abs().max().item()
    assert (given.double() - exact.double()).abs().max().item() <= bound


def assert_same_gradients(function, reference, *inputs, roundings=2):
    wide = [each.detach().double().requires_grad_() for each in inputs]
    result, exact = function(*inputs), reference(*wide)
    assert_near(result, exact, roundings)
    grad = torch.randn(result.shape).to(result)
    found = torch.autograd.grad(result, inputs, grad)
    for given, wanted in zip(found, torch.autograd.grad(exact, wide, grad.double())):
        assert_near(given, wanted, roundings)
