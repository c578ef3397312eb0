"""Checks of the op table against NumPy. Each function of SUITES fills one kernel."""

import math

import ml_dtypes
import numpy as np

from helpers import semantics
from helpers.lanes import Lanes, dtype_of
from helpers.matrix_checks import atoms, scaled_atoms
from helpers.memory_checks import accesses, atomics, buffers, lds_exchanges
from helpers.semantics import samples, unsigned
from rocke.core.ir import BF16, F16, F32, F64, I1, I8, I16, I32, I64, TF32, VectorType
from rocke.core.types import parse_type

FP8 = [parse_type(name) for name in ("fp8e4m3", "bf8e5m2", "fp8e4m3fnuz", "bf8e5m2fnuz")]


def _apply(k, meanings, kind, *arrays):
    values = [k.load(kind, array) for array in arrays]
    for name, meaning in meanings.items():
        k.expect(name, k.b.op(name, *values), meaning(*arrays))
    return values


def integers(k):
    for kind in map(parse_type, ("i8", "i16", "i32", "i64", "i16x2", "i8x3")):
        a, b = (samples(k.random, kind, k.threads) for _ in range(2))
        x, y = _apply(k, semantics.INTEGER_BINARY, kind, a, b)
        k.expect("select", k.b.select(x < y, y, x), np.maximum(a, b))
        _apply(k, semantics.SHIFTS, kind, a, b & kind.elem.bits - 1)
        if kind.count == 1:
            _apply(
                k,
                semantics.DIVISIONS,
                kind,
                a,
                np.where((b == 0) | (b == -1), 7, b).astype(b.dtype),
            )
        if kind in (I32, I64):
            _apply(k, semantics.BIT_COUNTS, kind, a)
        if kind == I32:
            k.expect("mul_hi", k.b.mul_hi(x, y), unsigned(a).astype(np.uint64) * unsigned(b) >> 32)
    # As a signed number, a true i1 is -1.
    a, b = (samples(k.random, I1, k.threads) for _ in range(2))
    x, y = k.load(I1, a), k.load(I1, b)
    for name, meaning in semantics.INTEGER_BINARY.items():
        k.expect(name, k.b.op(name, x, y), meaning(-a.astype(np.int8), -b.astype(np.int8)) & 1)


def floats(k):
    for kind in map(parse_type, ("f16", "bf16", "f32", "f64", "f16x2", "f32x2")):
        a, b, c = (samples(k.random, kind, k.threads) for _ in range(3))
        _apply(k, semantics.FLOAT_UNARY, kind, a)
        _apply(k, semantics.FLOAT_BINARY, kind, a, b)
        _apply(k, {"fma": semantics.fma}, kind, a, b, c)
        if kind == F32:
            _apply(k, {"fmax_of_numbers": np.maximum}, kind, *map(np.nan_to_num, (a, b)))


def casts(k):
    whole, real = (I8, I16, I32, I64), (F16, BF16, F32, F64)
    for kind in whole:
        a = samples(k.random, kind, k.threads)
        x, small = k.load(kind, a), k.load(kind, a >> max(kind.bits - 24, 0))
        for to in whole:
            if to.bits > kind.bits:
                k.expect(f"zext {kind}", k.b.zext(x, to), unsigned(a))
            if to != kind:
                k.expect(f"from {kind}", k.b.convert(x, to), a)
        for to in (F32, F64):
            k.expect(f"sitofp {kind}", k.b.sitofp(x, to), a.astype(dtype_of(to)))
            k.expect(f"uitofp {kind}", k.b.uitofp(x, to), unsigned(a).astype(dtype_of(to)))
        for to in (F16, BF16):
            wanted = (a >> max(kind.bits - 24, 0)).astype(np.float32).astype(dtype_of(to))
            k.expect(f"sitofp {kind}", k.b.sitofp(small, to), wanted)
    for kind in real:
        a = samples(k.random, kind, k.threads)
        inside = np.clip(np.nan_to_num(a.astype(np.float64)), -120, 120).astype(a.dtype)
        x, y = k.load(kind, a), k.load(kind, inside)
        for to in real:
            k.expect(f"from {kind}", k.b.convert(x, to), a.astype(np.float64).astype(dtype_of(to)))
        for to in whole:
            k.expect(f"fptosi {kind}", k.b.fptosi(y, to), inside.astype(np.float64))
            k.expect(f"fptoui {kind}", k.b.fptoui(abs(y), to), abs(inside.astype(np.float64)))
        k.expect("bitcast", k.b.bitcast(y, VectorType(I8, kind.bits // 8)), inside.view(np.int8))
    ties = np.resize(
        np.array([0x3F808000, 0x3F80C000, 0x3F818000, 0x7F800001], np.uint32), k.threads
    )
    wanted = np.resize([1, 1 + 2**-7, 1 + 2**-6, np.nan], k.threads)
    k.expect("ties", k.b.convert(k.load(F32, ties.view(np.float32)), BF16), wanted)


def narrow_floats(k):
    count = 256 // k.threads
    for kind in FP8:
        dtype, vector = dtype_of(kind), VectorType(kind, count)
        every = np.arange(256, dtype=np.uint8).view(dtype).reshape(k.threads, count)
        exact = every.astype(np.float32)
        k.expect(f"from {kind}", k.b.convert(k.load(vector, every), F32), exact)
        # Each value, the ties between neighbours, and what is too small or too large.
        ties = (exact + np.roll(exact, 1)) / 2
        beyond = k.random.standard_normal(exact.shape) * 10.0 ** k.random.integers(
            -9, 7, exact.shape
        )
        beyond.flat[:4] = -1e-10, -0.0, np.inf, -np.inf
        most = float(ml_dtypes.finfo(dtype).max)
        for a in (exact, ties, beyond.astype(np.float32)):
            x = k.load(VectorType(F32, count), a)
            k.expect("convert", k.b.convert(x, kind), a.astype(dtype))
            k.expect(
                "saturate",
                k.b.convert(x, kind, saturate=True),
                np.clip(a, -most, most).astype(dtype),
            )
        zero = k.b.convert(k.load(F32, np.full(k.threads, -1e-10)), kind, saturate=True)
        k.expect("the sign of zero", k.b.bitcast(zero, I8), 0 if "fnuz" in kind.name else -128)
    a = samples(k.random, F32, k.threads) * 50
    x = k.load(F32, a)
    fraction, exponent = np.frexp(a.astype(np.float64))
    k.expect(
        "tf32",
        k.b.convert(k.b.convert(x, TF32), F32),
        np.ldexp(np.rint(fraction * 2048), exponent - 11),
    )
    for kind in (I8, I32):
        ends = np.iinfo(dtype_of(kind))
        wanted = np.clip(np.rint(np.nan_to_num(a.astype(np.float64))), ends.min, ends.max)
        k.expect("saturate", k.b.convert(x, kind, saturate=True), wanted)
    k.expect(
        "saturate",
        k.b.convert(x * 200, F16, saturate=True),
        np.clip(a * 200, -65504, 65504).astype(np.float16),
    )


def functions(k):
    def near(name, meaning, low, high, relative=0.0, absolute=0.0, count=2):
        a = k.random.uniform(low, high, (k.threads, count)).astype(np.float32)
        a[::4] *= np.float32(1e-3)
        wanted = np.vectorize(meaning)(a.astype(np.float64))
        value = getattr(k.b, name)(k.load(VectorType(F32, count), a))
        k.expect(name, value, wanted, relative * abs(wanted) + absolute)

    near("exp2", np.exp2, -100, 100, 3e-7)
    near("rcp_fast", np.reciprocal, 0.1, 1e6, 3e-7, count=1)
    near("rsqrt", lambda x: x**-0.5, 0.1, 1e6, 3e-7)
    near("log2", np.log2, 0.1, 1e6, 3e-7, 3e-7)
    near("sin_turns", lambda x: math.sin(math.tau * x), -0.5, 0.5, 0, 1e-6, count=1)
    near("cos_turns", lambda x: math.cos(math.tau * x), -0.5, 0.5, 0, 1e-6, count=1)
    near("exp", math.exp, -20, 20, 22 * 2**-23)
    near("log", math.log, 0.1, 1e6, 1e-6, 1e-6)
    near("sin", math.sin, -1e5, 1e5, 0, 1e-6)
    near("cos", math.cos, -1e5, 1e5, 0, 1e-6)
    near("tanh", math.tanh, -6, 6, 2e-6)
    near("erf", math.erf, -4, 4, 2e-6)
    near("sigmoid", lambda x: 1 / (1 + math.exp(-x)), -20, 20, 0, 1e-6)


def across_lanes(k):
    b, lane = k.b, np.arange(k.threads)
    a, other = (samples(k.random, I32, k.threads)[:, 0] for _ in range(2))
    x, chosen = k.load(I32, a), k.random.integers(0, k.threads, k.threads)
    k.expect("lane_id", b.lane_id(), lane)
    k.expect("uniform", b.uniform(x), a[0])
    k.expect("shuffle", b.shuffle(x, k.load(I32, chosen)), a[chosen])
    k.expect("read_lane", b.read_lane(x, k.load(I32, lane * 0 + 29)), a[29])
    k.expect("ballot", b.ballot(x < 0), np.uint64(sum(1 << int(i) for i in lane[a < 0])))
    k.expect("opaque", b.opaque(x), a)
    k.expect("seldom", b.select(b.seldom(x < 0), x, x + 1), np.where(a < 0, a, a + 1))
    for mask in (1, 7, 16, 31):
        k.expect("butterfly", b.butterfly(x, mask), a[lane ^ mask])
    if k.has("amdgpu"):
        k.expect(
            "permute_quads",
            b.permute_quads(x, 0b01_00_11_11),
            a[lane & ~3 | np.array([3, 3, 0, 1])[lane & 3]],
        )
        k.expect("rotate_rows", b.rotate_rows(x, 3), a[lane & ~15 | lane - 3 & 15])
        b.keep(x)
        k.expect("opaque_uniform", b.opaque_uniform(b.uniform(x)), a[0])
        b.set_priority(2)
        b.sched_barrier(0)
        b.sched_group_barrier(2, 1, 0)
        which = k.random.integers(0, 8, (k.threads, 4)).astype(np.uint8)
        both = np.stack([a, other], 1).astype(np.int32).view(np.uint8)
        k.expect(
            "permute_bytes",
            b.permute_bytes(x, k.load(I32, other), k.load(I32, which.view(np.int32)[:, 0])),
            np.take_along_axis(both, which, 1).view(np.int32)[:, 0],
        )
    for byte, kind in enumerate((F16, BF16, BF16, F16)) if k.has("mfma_scaled") else ():
        codes = np.stack([a >> 8 * byte & 15, a >> 8 * byte + 4 & 15], 1).astype(np.uint8)
        wanted = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        scale = np.exp2(lane % 7 - 3).astype(np.float32)
        widened = b.fp4_to_half(x, k.load(F32, scale), byte, VectorType(kind, 2))
        k.expect("fp4_to_half", widened, wanted * scale[:, None])
    for half in (0, 1) if k.has("fnuz_fp8") or k.has("ocp_fp8") else ():
        kind = ml_dtypes.float8_e4m3fnuz if k.has("fnuz_fp8") else ml_dtypes.float8_e4m3fn
        codes = np.stack([a >> 16 * half & 63, a >> 16 * half + 8 & 63], 1).astype(np.uint8)
        widened = b.e4m3_half_to_f32(b.land(x, b.const_i32(0x3F3F3F3F)), half)
        k.expect("e4m3_half_to_f32", widened, codes.view(kind).astype(np.float32))
    if k.has("swap_rows"):
        k.expect("swap_rows", b.swap_rows(x), a[lane ^ 16])
    for bit in (16, 32) if k.has("swap_lanes") else ():
        wanted = (
            np.where(lane & bit, other[lane ^ bit], a),
            np.where(lane & bit, other, a[lane ^ bit]),
        )
        k.expect("swap_lanes", b.swap_lanes(x, k.load(I32, other), bit), np.stack(wanted, 1))


def structure(k):
    b = k.b
    a = k.random.integers(0, 9, (k.threads, 4))
    x = k.load(VectorType(I32, 4), a)
    k.expect("pack", b.vec_pack([b.vec_slice(x, 2, 2), b.vec_slice(x, 0, 2)]), np.roll(a, 2, 1))
    loop = b.scf_for_iter(x[0], 12, 3, [0])
    with loop as (i, [total]):
        b.scf_yield(total + i)
    k.expect("for", loop.results[0], [sum(range(first, 12, 3)) for first in a[:, 0]])
    with (loop := b.scf_for_iter(2**31 - 6, 2**31 - 1, 4, [x[0]])) as (i, [total]):
        b.scf_yield(total + 1)
    k.expect("for, up to the largest index", loop.results[0], a[:, 0] + 2)
    with (loop := b.scf_while([x[1] + 1])) as (test, body):
        with test as [n]:
            b.scf_yield(n < 20)
        with body as [n]:
            b.sleep()
            b.scf_yield(n * 3)
    k.expect(
        "while",
        loop.results[0],
        [min(m for e in range(4) if (m := n * 3**e) >= 20) for n in a[:, 1] + 1],
    )
    with (branch := b.scf_if_else(x[2] < 4, [I32])) as (then, otherwise):
        with then:
            b.scf_yield(x[3])
        with otherwise:
            b.scf_yield(b.undefined(I32))
    k.expect("if", b.select(x[2] < 4, branch.results[0], -1), np.where(a[:, 2] < 4, a[:, 3], -1))


def positions(k):
    """Each thread of a small grid writes where it is, at the place that this names."""
    b, k.grid, k.block = k.b, (2, 3, 4), (4, 3, 2)
    ids = [b.op(f"{what}_id_{axis}") for what in ("block", "thread") for axis in "zyx"]
    sizes = [b.op(f"{what}_dim_{axis}") for what in ("grid", "block") for axis in "zyx"]
    shape = (*k.grid[::-1], *k.block[::-1])
    wanted = np.array([(*at, *shape) for at in np.ndindex(shape)], np.int32)
    pointer, offset = k.place(np.full_like(wanted, -1))
    flat = 0
    for index, size in zip(ids, shape):
        flat = flat * size + index
    b.global_store_vN(pointer, flat * 12, b.vec_pack(ids + sizes), 12)
    k.expect_memory("positions", offset, wanted, np.int32)


SUITES = {
    suite.__name__: suite
    for suite in (
        integers, floats, casts, narrow_floats, functions, across_lanes, structure, positions,
        accesses, atomics, buffers, lds_exchanges, atoms, scaled_atoms,
    )
}  # fmt: skip


def build(suite, arch, every=1):
    """The suite's kernel, or None where the target has none of its ops."""
    k = Lanes(arch, every=every)
    with np.errstate(all="ignore"):
        return None if SUITES[suite](k) is NotImplemented else k
