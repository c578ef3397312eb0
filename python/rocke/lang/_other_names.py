"""What to write in place of a name that Triton or NumPy has, and rocke.lang has not."""

from collections.abc import Iterable

_METHODS = "all any argmax argmin argsort broadcast_to cumsum max mean min reshape sort sum"
_ATOMICS = "add and cas max min or xor"
_INSTEAD = {
    **{name: f"the tile's method, t.{name}(...)" for name in _METHODS.split()},
    **{f"atomic_{name}": f"x.atomic_{name}(index, ...)" for name in _ATOMICS.split()},
    **{f"float{bits}": f"rk.f{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"rk.i{bits}" for bits in (1, 8, 16, 32, 64)},
    **{f"uint{bits}": f"rk.u{bits}" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("dot", "matmul"), "a @ b, or rk.mma(a, b, c)"),
    **dict.fromkeys(("load", "make_block_ptr"), "x.load(origin, shape)"),
    **dict.fromkeys(("trans", "permute", "transpose"), "t.T, or t.transpose(axes)"),
    **dict.fromkeys(("join", "interleave"), "rk.stack((a, b), axis=-1)"),
    "abs": "Python's abs",
    "associative_scan": "t.scan(function, axis), or rk.scan",
    "atomic_xchg": "x.atomic_exchange(index, value)",
    "autotune": "@rk.kernel(configs=[...])",
    "bfloat16": "rk.bf16",
    "cast": "t.to(dtype)",
    "cat": "rk.concatenate",
    "constexpr": "rk.Const[int]",
    "debug_barrier": "rk.sync",
    "device_assert": "assert",
    "device_print": "print",
    "dot_scaled": "rk.scaled_mma",
    "expand_dims": "t[:, None]",
    "flip": "t[::-1]",
    "float8e4b8": "rk.e4m3fnuz",
    "float8e4nv": "rk.e4m3",
    "float8e5": "rk.e5m2",
    "full_like": "rk.full(t.shape, value, t.dtype)",
    "gather": "a buffer from rk.shared, indexed by a tile",
    "jit": "@rk.kernel",
    "num_programs": "the extents that you give to rk.grid",
    "ones": "rk.full(shape, 1.0)",
    "program_id": "i, j = rk.grid(rows, columns), or rk.tiles",
    "rand": "rk.random",
    "randint": "rk.random_bits",
    "range": "Python's range",
    "split": "slices, such as t[:, 0::2]",
    "static_assert": "assert",
    "static_range": "rk.unroll(range(n))",
    "store": "x.store(origin, tile)",
    "zeros_like": "rk.zeros(t.shape, t.dtype)",
}


def advice_for(name: str, known: Iterable[str]) -> str:
    """A sentence with a space before it, or nothing."""
    if name in _INSTEAD:
        return f" Use {_INSTEAD[name]}."
    import difflib

    close = difflib.get_close_matches(name, [each for each in known if each[0] != "_"], 1, 0.8)
    return f" Did you mean rk.{close[0]}?" if close else ""
