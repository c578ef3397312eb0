"""Random arithmetic in many types gives the same bits on an emulated GPU as on the host's CPU.

clang compiles one source for both, so this reaches the forms that instruction selection makes:
SDWA, packed and dual-issue instructions, 16-bit registers, modifiers and scalar arithmetic.
"""

import ctypes
import os
import random
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocke
from emulator.building import TARGETS, clang, clang_assembly

SEED = int(os.environ.get("ROCKE_TEST_SEED", "0"))
PROGRAMS, THREADS, WORDS = 40, 128, 8
INTEGERS = ["u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64"]
FLOATS = ["f16", "f32", "f64"]
PAIRS = ["u16x2", "i16x2", "f16x2", "f32x2"]

PRELUDE = """
using u8 = unsigned char; using i8 = signed char; using u16 = unsigned short; using i16 = short;
using u32 = unsigned; using i32 = int; using u64 = unsigned long long; using i64 = long long;
using f16 = _Float16; using f32 = float; using f64 = double;
#define PAIR(T) using T##x2 = T __attribute__((ext_vector_type(2)));
PAIR(u16) PAIR(i16) PAIR(f16) PAIR(f32)
#define B(name) __builtin_elementwise_##name
#pragma clang fp contract(off)
#ifdef __HIP_DEVICE_COMPILE__
#define PROGRAM(name) extern "C" __attribute__((global)) void name(const u64* in, u64* out)
#define EACH_THREAD const u32 t = __builtin_amdgcn_workitem_id_x();
#else
#define PROGRAM(name) extern "C" void name(const u64* in, u64* out)
#define EACH_THREAD for (u32 t = 0; t < 128; ++t)
#endif
"""

# In these, a, b and c are values of type T, which has W bits, and k is a small constant.
INTEGER_FORMS = """a + b; a - b; u64(a) * u64(b); a & b; a | b; a ^ b; ~a & b; a + k; k - a; a * k
    a >> (b & (W - 1)); u64(a) << (b & (W - 1)); a >> (k & (W - 1)); u64(a) << (k & (W - 1))
    a / T(b >> 1 & 0x3fffff3f | 2); a % T(b & 0x3f | 2); a / T(k | 2); (a >> (k & 7)) & 0x1f
    a < b ? c : a; a == T(k) ? b : c; a >= b; B(min)(a, b); B(max)(B(min)(a, b), c)
    B(min)(B(max)(a, T(3)), T(100)); B(add_sat)(a, b); B(sub_sat)(a, b); B(bitreverse)(a)
    B(popcount)(a); __builtin_clzll(u64(a) | 1); __builtin_ctz(u32(a) | 1 << 31)
    __builtin_bswap32(a); __builtin_rotateleft32(a, b); (a & b) | (~a & c); a > b ? a - b : b - a
    u32(a & 0xffffff) * u32(b & 0xffffff) + u32(c)
    i64(i32(a)) * i32(b) >> 32; u64(u32(a)) * u32(b) + c
    a & 0xff00 | b >> 8 & 0xff; a < 0 ? -u64(a) : a"""
FLOAT_FORMS = """a + b; a - b; a * b; a / b; -a * B(abs)(b); a * T(k); a + T(0.5); T(4) - a
    B(floor)(a); B(ceil)(a); B(trunc)(a); B(roundeven)(a); B(round)(a); B(abs)(a)
    a < b ? c : a; !(a >= b) ? b : c; a != b ? c : -a; __builtin_isfinite(a) ? a : b
    B(min)(a, b) + T(0); B(max)(B(max)(a, b), c) + T(0); B(minimum)(a, b); B(maximum)(a, b)
    B(min)(B(max)(a * b, T(0)), T(1)) + T(0); B(copysign)(a, b == b ? b : T(1))
    __builtin_ldexp(a, k - 20); __builtin_fma(a, b, c) * (W == 64); __builtin_sqrt(f64(a))"""
PAIR_FORMS = """a + b; a - b.yx; a * b; a.xx * b + c.yy; -a; a + T{k, 2}; a * T(2); T{a.y, b.x}
    B(max)(a, b) + T(0); B(min)(a.yx, b) + T(0); a < b ? c : a"""


def cast(value, old, new):
    if old in PAIRS:
        value, old = f"{value}.y", old[:-2]
    if new in PAIRS:
        return f"{new}{{{cast(value, old, new[:-2])}, 3}}"
    if old in FLOATS and new in INTEGERS:
        return f"{new}({value} > -9999 && {value} < 9999 ? i32({value}) : 7)"
    # The host would round a wide value to f16 twice.
    return f"f16(f32({value}) + 0.25f)" if new == "f16" else f"{new}({value})"


def program(name, rng):
    types = rng.sample(INTEGERS + FLOATS + PAIRS, 3)
    # Values that every thread shares go to the scalar unit.
    places = [f"{i}" if rng.random() < 0.4 else f"t * {WORDS} + {i}" for i in range(WORDS)]
    lines, values = [], []

    def define(kind, text):
        lines.append(f"const {kind} v{len(values)} = {text};")
        values.append((f"v{len(values)}", kind))

    def operand(kind):
        value, old = rng.choice(values)
        return value if old == kind else cast(value, old, kind)

    for place in places:
        kind = rng.choice(types)
        define(kind, f"*(const {kind}*)(in + {place})")
    for _ in range(30):
        kind = rng.choice(types)
        forms = PAIR_FORMS if kind in PAIRS else FLOAT_FORMS if kind in FLOATS else INTEGER_FORMS
        form = rng.choice(forms.replace("\n", ";").split(";"))
        given = ", ".join(f"{letter} = {operand(kind)}" for letter in "abc")
        constants = f"k = {rng.randrange(1, 70)}, W = {kind[1:3]}"
        define(kind, f"({{ using T = {kind}; enum {{ {constants} }}; T {given}; (T)({form}); }})")
    for i, (value, kind) in enumerate(values[WORDS:]):
        # A NaN's sign and payload are not specified.
        stored = f"{value} == {value} ? {value} : {kind}(9)"
        lines.append(f"*({kind}*)(out + t * 32 + {i}) = {stored};")
    return f"PROGRAM({name}) {{ EACH_THREAD {{\n" + "\n".join(lines) + "\n} }\n"


FLAGS = "-w", "-Wno-c++11-narrowing", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"
FLAGS += ("-Xclang", "-ffloat16-excess-precision=none")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    rng = random.Random(SEED)
    path = tmp_path_factory.mktemp("random") / "programs.hip"
    path.write_text(PRELUDE + "".join(program(f"p{i}", rng) for i in range(PROGRAMS)))
    return path


@pytest.fixture(scope="module")
def host(source):
    library = source.with_suffix(".so")
    command = [clang(), "-x", "c++", "-std=c++20", "-shared", "-fPIC", *FLAGS]
    subprocess.run([*command, source, "-lm", "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.mark.parametrize("arch", TARGETS)
def test_random_programs_agree_with_the_host(arch, source, host, rng):
    binary = rocke.assemble(clang_assembly(source, arch, *FLAGS), arch)
    module = rocke.device(f"emu:{arch}").load(binary)
    # Every field that could be a NaN is a quiet one, since hosts treat the others as they like.
    given = rng.integers(0, 2**64, (THREADS, WORDS), np.uint64)
    given >>= rng.choice(np.array([0, 0, 0, 20, 58], np.uint64), given.shape)
    for dtype, quiet in ((np.float16, 9), (np.float32, 22), (np.float64, 51)):
        view = given.view(f"u{np.dtype(dtype).itemsize}")
        view[np.isnan(given.view(dtype))] |= view.dtype.type(1 << quiet)
    for name in (f"p{i}" for i in range(PROGRAMS)):
        actual, expected = np.zeros((2, THREADS, 32), np.uint64)
        module[name].launch(grid=1, block=THREADS, args=[given, actual])
        host[name](given.ctypes, expected.ctypes)
        assert_array_equal(actual, expected, f"{name} of {source}")
