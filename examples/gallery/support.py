"""What the gallery's files share: lists of configurations, random problems and the check.

A file holds one or more kernels, which run in order, and three more names:

    CONFIGS                   the constants to tune over
    problem(draw, **sizes)    the arguments by name, small and ragged unless sizes are given
    reference(**arguments)    what each output should hold, from the arguments in float64
"""

import importlib
import inspect
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

import rocke
import rocke.lang as rk

BF16 = ml_dtypes.bfloat16
NAMES = sorted(path.stem for path in Path(__file__).parent.glob("*.py") if path.stem != "support")
_FAMILIES = {
    "sm_90a": ("hopper",),
    "gfx90a": ("cdna",),
    "gfx942": ("cdna",),
    "gfx950": ("cdna4", "cdna"),
    "gfx1151": ("rdna",),
    "gfx1201": ("rdna",),
}


class Configs(list):
    """A list of configurations, written as rows of values under `names`, by family of GPU."""

    def __init__(self, names, **families):
        self._families = {
            family: [dict(zip(names.split(), row)) for row in rows]
            for family, rows in families.items()
        }
        for configs in self._families.values():
            self.extend(config for config in configs if config not in self)

    def of(self, arch):
        """Those that are meant for this GPU. A family with no rows of its own has the `usual`."""
        families = (*_FAMILIES.get(arch, ("rdna",)), "usual")
        return next(self._families[each] for each in families if each in self._families)


class Draw:
    """Makes the arrays of a problem for one GPU, and remembers which of them are outputs."""

    def __init__(self, arch, seed=0):
        self.random = np.random.default_rng(seed)
        self.fp8 = ml_dtypes.float8_e4m3fnuz if arch == "gfx942" else ml_dtypes.float8_e4m3fn
        self.outputs = []

    def normal(self, shape, dtype=BF16, scale=1.0, mean=0.0):
        return (mean + scale * self.random.standard_normal(shape, np.float32)).astype(dtype)

    def integers(self, low, high, shape, dtype=np.int32):
        return self.random.integers(low, high, shape, dtype)

    def output(self, shape, dtype=BF16, fill=np.nan):
        self.outputs.append(np.full(shape, np.array(fill, dtype)))
        return self.outputs[-1]

    def output_names(self, arguments):
        return [name for name, x in arguments.items() if any(x is out for out in self.outputs)]


class Example:
    """One file of the gallery."""

    def __init__(self, names):
        self.kernels = [each for each in names.values() if isinstance(each, rk.Kernel)]
        self.configs, self.problem = names["CONFIGS"], names["problem"]
        self.reference = names["reference"]

    @classmethod
    def named(cls, name):
        return cls(vars(importlib.import_module(name)))

    def calls(self, arguments):
        """Each kernel, with those of the arguments that it takes."""
        taken = ((kernel, inspect.signature(kernel).parameters) for kernel in self.kernels)
        return [
            partial(kernel, **{name: arguments[name] for name in names if name in arguments})
            for kernel, names in taken
        ]

    def run(self, arguments, device=None):
        for call in self.calls(arguments):
            call(device=device)

    def build(self, arguments, arch):
        """The kernels that `run` would launch on a GPU, which need not be present."""
        return [rocke.ops.explain(call, arch=arch).kernel for call in self.calls(arguments)]

    def wrong_outputs(self, arguments):
        """After a run: each output that is too far from the reference, with its error."""
        wide = {name: _widened(x) for name, x in arguments.items()}
        errors = {name: error(wide[name], x) for name, x in self.reference(**wide).items()}
        return {k: e for k, e in errors.items() if not e <= tolerance(arguments[k].dtype)}


def error(got, expected):
    """The largest difference, relative to an element's size plus the size of those around it."""
    squares = expected**2
    typical = (squares.mean(-1)[..., None] + squares.mean()) ** 0.5
    return float((abs(got - expected) / (abs(expected) + typical + 1e-30)).max())


def tolerance(dtype):
    """A few roundings for a 16-bit type, one for an 8-bit type, and a long sum's for float32."""
    if np.issubdtype(dtype, np.integer):
        return 0
    return {1: 1, 2: 5, 4: 2**12}[np.dtype(dtype).itemsize] * float(ml_dtypes.finfo(dtype).eps)


def power_of_two(n):
    return 1 << (n - 1).bit_length()


def check(names):
    """Runs a file's kernels on the default device, and compares with its reference."""
    example = Example(names)
    arguments = example.problem(Draw(rocke.device().arch))
    example.run(arguments)
    wrong = example.wrong_outputs(arguments)
    assert not wrong, wrong
    print(f"{Path(names['__file__']).stem} is right")


def _widened(x):
    is_real = isinstance(x, np.ndarray) and not np.issubdtype(x.dtype, np.integer)
    return x.astype(np.float64) if is_real else x
