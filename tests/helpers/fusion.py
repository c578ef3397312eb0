"""Runs a function through the torch.compile back end, beside PyTorch in a wider type."""

from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_ERRORS = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


class Compiled:
    """A compiled function, and what the back end said of its graphs."""

    def __init__(self, function, rest="eager", **how):
        self.reports = []
        self.function = function
        options = {"rest": rest, "report": self.reports.append}
        self.compiled = torch.compile(function, backend="rocke", options=options, **how)

    def __call__(self, *args, **keywords):
        with torch.no_grad():
            return self.compiled(*args, **keywords)

    def check(self, *args):
        """The results, their layouts and the arguments afterwards are PyTorch's."""
        wide, plain = (tree_map_only(torch.Tensor, each, args) for each in (_widened, torch.clone))
        with torch.no_grad():
            exact, usual = self.function(*wide), self.function(*plain)
        given = self(*args)
        floats = [t.dtype for t in tree_leaves(args) if getattr(t, "dtype", None) in _ERRORS]
        bound = max(map(_ERRORS.get, floats))
        for ours, wanted in zip(
            tree_leaves((given, args)), tree_leaves((exact, wide)), strict=True
        ):
            if isinstance(ours, torch.Tensor) and ours.numel():
                largest = wanted.double().nan_to_num(posinf=0, neginf=0).abs().max().item()
                torch.testing.assert_close(
                    ours.double(), wanted.double(), rtol=0, atol=bound * largest, equal_nan=True
                )
        for ours, theirs in zip(tree_leaves(given), tree_leaves(usual)):
            assert (ours.dtype, ours.is_contiguous()) == (theirs.dtype, theirs.is_contiguous())
        return self

    def check_gradients(self, *args):
        """The results, and the gradients of the arguments that need one, are PyTorch's."""
        exact = _with_gradients(self.function, args, _widened)
        ours = _with_gradients(self.compiled, args, torch.clone)
        bound = max(_ERRORS.get(getattr(t, "dtype", None), 0) for t in tree_leaves(args))
        for given, wanted in zip(ours, exact, strict=True):
            assert (given is None) == (wanted is None)
            if wanted is not None:
                largest = wanted.abs().max().item()
                torch.testing.assert_close(given.double(), wanted, rtol=0, atol=2 * bound * largest)
        return self

    @property
    def fused(self):
        """One entry for each op of the last graph, such as "gemm: bias, residual", sorted."""
        found = Counter()
        for (name, _, rest), count in self.reports[-1].fused.items():
            found[f"{name}: {rest}" if rest else name] += count
        return sorted(found.elements())

    @property
    def left(self):
        """The reason for each of PyTorch's ops in the last graph."""
        return dict(self.reports[-1].left.keys())


def _widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor.clone()


def _with_gradients(function, args, copy):
    args = tree_map_only(
        torch.Tensor, lambda t: copy(t.detach()).requires_grad_(t.requires_grad), args
    )
    results = [each for each in tree_leaves(function(*args)) if each.is_floating_point()]
    draws = torch.Generator().manual_seed(1)
    recorded = [each for each in results if each.requires_grad]
    incoming = [torch.randn(t.shape, generator=draws).bfloat16().to(t) for t in recorded]
    leaves = [each for each in tree_leaves(args) if getattr(each, "requires_grad", False)]
    found = torch.autograd.grad(recorded, leaves, incoming, allow_unused=True)
    return [*(each.detach().double() for each in results), *found]


def trained(function, *args, **how):
    """As `checked`, for the gradients of the arguments that require one."""
    torch.compiler.reset()
    return Compiled(function, fullgraph=True, **how).check_gradients(*args)


def learned(place, *shapes, **how):
    return [each.requires_grad_() for each in normal(place, *shapes, **how)]


def checked(function, *args, **how):
    torch.compiler.reset()
    return Compiled(function, fullgraph=True, **how).check(*args)


def normal(place, *shapes, dtype=torch.float16):
    """Matrices are scaled as weights are, so that results stay near 1."""
    scales = [shape[-1] ** -0.5 if len(shape) == 2 else 1 for shape in shapes]
    return [(torch.randn(shape) * by).to(place, dtype) for shape, by in zip(shapes, scales)]
