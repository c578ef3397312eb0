"""The elementary functions, where their arguments or results are subnormal."""

import numpy as np
import pytest

import rocke
from helpers.lanes import Lanes
from rocke.core.ir import F32, VectorType

LIMITS = np.finfo(np.float32)
SMALL = np.geomspace(2.0**-149, 2.0**-120, 64)
# Each function's meaning, its arguments and its relative error.
FUNCTIONS = {
    "exp": (np.exp, np.linspace(-106, -85, 64), 108 * LIMITS.eps),
    "exp2": (np.exp2, np.linspace(-152, -123, 64), 3 * LIMITS.eps),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), np.linspace(-106, -85, 64), 112 * LIMITS.eps),
    "log": (np.log, SMALL, 1e-6),
    "log2": (np.log2, SMALL, 1e-6),
    "rsqrt": (lambda x: 1 / np.sqrt(x), SMALL, 3 * LIMITS.eps),
    "sqrt": (np.sqrt, SMALL, LIMITS.eps),
    "rcp": (np.reciprocal, np.geomspace(2.0**120, 2.0**127.9, 64), LIMITS.eps),
    "sin": (np.sin, SMALL, 0),
    "tanh": (np.tanh, SMALL, 0),
    "erf": (lambda x: x * 2 / np.sqrt(np.pi), SMALL, LIMITS.eps),
}


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
def test_functions_keep_subnormal_arguments_and_results(device, codegen):
    if codegen == "direct" and device.startswith("cuda"):
        pytest.skip("only AMD has the direct code generator")
    k = Lanes(rocke.device(device).arch, threads=64)
    for name, (meaning, arguments, relative) in FUNCTIONS.items():
        x = np.float32([arguments, -arguments]).T
        x[:3, 1] = 0, np.inf, np.nan
        if name == "erf":
            x[1, 1] = -0.0
        with np.errstate(all="ignore"):
            wanted = meaning(x.astype(np.float64))
            wanted = np.where(wanted > LIMITS.max, np.inf, wanted)
            error = relative * np.nan_to_num(abs(wanted), posinf=0) + LIMITS.smallest_subnormal
        k.expect(name, getattr(k.b, name)(k.load(VectorType(F32, 2), x)), wanted, error)
    k.check(device, codegen=codegen)
