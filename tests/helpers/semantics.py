"""What the elementwise ops compute, in NumPy. Integers are held as signed."""

import operator

import numpy as np

from helpers.lanes import dtype_of


def unsigned(x):
    return x if x.dtype == bool else x.view(f"u{x.itemsize}")


def _as_unsigned(function):
    def apply(a, b):
        result = function(unsigned(a), unsigned(b))
        return result if result.dtype == bool else result.view(a.dtype)

    return apply


def _of_bits(function):
    def apply(x):
        digits = (format(int(each), f"0{8 * x.itemsize}b") for each in unsigned(x).flat)
        return np.array([function(each) for each in digits], x.dtype).reshape(x.shape)

    return apply


def _rounded_once(function):
    def apply(*operands):
        exact = np.longdouble if function is _fma and operands[0].itemsize == 8 else np.float64
        return function(*(x.astype(exact) for x in operands)).astype(operands[0].dtype)

    return apply


def _fma(a, b, c):
    return a * b + c


_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}

INTEGER_BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "smin": np.minimum, "smax": np.maximum,
    "umin": _as_unsigned(np.minimum), "umax": _as_unsigned(np.maximum),
    "cmp_ult": _as_unsigned(np.less), "cmp_ule": _as_unsigned(np.less_equal),
    **{f"cmp_{name}": order for name, order in _ORDERS.items()},
}  # fmt: skip
SHIFTS = {"shl": np.left_shift, "lshr": _as_unsigned(np.right_shift), "ashr": np.right_shift}
DIVISIONS = {
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "mod": np.fmod,
    "udiv": _as_unsigned(np.floor_divide),
    "umod": _as_unsigned(np.remainder),
}
BIT_COUNTS = {
    "popcount": _of_bits(lambda digits: digits.count("1")),
    "leading_zeros": _of_bits(lambda digits: len(digits) - len(digits.lstrip("0"))),
    "trailing_zeros": _of_bits(lambda digits: len(digits) - len(digits.rstrip("0"))),
}
FLOAT_UNARY = {
    name: _rounded_once(function)
    for name, function in {
        "fneg": np.negative, "fabs": np.abs, "floor": np.floor, "ceil": np.ceil,
        "rint": np.rint, "sqrt": np.sqrt,
    }.items()
}  # fmt: skip
FLOAT_BINARY = {
    name: _rounded_once(function)
    for name, function in {
        "fadd": np.add, "fsub": np.subtract, "fmul": np.multiply, "fdiv": np.divide,
        "fmin": np.fmin, "fmax": np.fmax, "copysign": np.copysign,
    }.items()
} | {f"fcmp_{name}": order for name, order in _ORDERS.items()}  # fmt: skip
fma = _rounded_once(_fma)


def samples(random, kind, rows):
    """Values of a type with its edges among them. A product of two floats is exact in float64."""
    dtype, shape = dtype_of(kind), (rows, kind.count)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if kind.is_integer:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = random.integers(least, most, shape, dtype) >> random.integers(
            0, kind.elem.bits, shape, dtype
        )
        edges = np.array([0, 1, -1, 2, least, most], dtype)
    else:
        values = (random.standard_normal(shape, np.float32) * 8).astype(dtype)
        edges = np.array([0, 1, -1, 0.5, 2.5, -1.5, np.inf, -np.inf, np.nan]).astype(dtype)
    return np.where(random.random(shape) < 0.3, random.choice(edges, shape), values)
