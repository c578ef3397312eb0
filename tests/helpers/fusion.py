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


def checked(function, *args, **how):
    torch.compiler.reset()
    return Compiled(function, fullgraph=True, **how).check(*args)


def normal(place, *shapes, dtype=torch.float16):
    """Matrices are scaled as weights are, so that results stay near 1."""
    scales = [shape[-1] ** -0.5 if len(shape) == 2 else 1 for shape in shapes]
    return [(torch.randn(shape) * by).to(place, dtype) for shape, by in zip(shapes, scales)]
