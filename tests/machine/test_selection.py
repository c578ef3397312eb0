"""Every op of the table, through both code generators, must give the same bits."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest

import rocke

TYPES = {"i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64, "f16": np.float16}
TYPES |= {"bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
INTEGERS, FLOATS = list(TYPES)[:4], list(TYPES)[4:]
THREADS, SLOT = 64, 64  # each thread has a slot of so many bytes for each input and result


class Program:
    """IR text whose threads load inputs and store results. With `uniform`, a workgroup's threads
    all load the same, so the scalar ALU does the work."""

    def __init__(self, uniform=False):
        self.lines, self.inputs, self.results = [], [], []
        self.numbers = itertools.count(2)
        self.uniform = uniform
        self.thread = self.op("thread_id_x")
        index = self.op("block_id_x") if uniform else self.thread
        offset = self.op("mul", index, self.const(SLOT))
        self.source, self.sink = (
            self.op("advance", p, offset, to="ptr<i8,global>") for p in ("%0", "%1")
        )

    def op(self, name, *operands, to="i32", at=()):
        result = f"%{next(self.numbers)}"
        attributes = f"[{', '.join(map(str, at))}]" if at else ""
        self.lines.append(f"{result} = {name} {' '.join(operands)} {attributes} : {to}")
        return result

    def const(self, value, to="i32"):
        return self.op("const", at=[value], to=to)

    def load(self, values, to, align=16):
        raw = np.zeros((THREADS, SLOT), np.uint8)
        data = np.ascontiguousarray(values).reshape(THREADS, -1).view(np.uint8)
        raw[:, : data.shape[1]] = data
        self.inputs.append(raw)
        return self.op(
            "load", self.source, to=to, at=[(len(self.inputs) - 1) * THREADS * SLOT, align]
        )

    def keep(self, name, *operands, to="i32", at=(), align=16):
        value = self.op(name, *operands, to=to, at=at)
        label = self.lines[-1]
        if to.partition("x")[0] == "i1":
            to = "i8" + to[2:]
            value = self.op("zext", value, to=to)
        self.store(value, to, label, align)
        return value

    def store(self, value, to, label, align=16):
        self.lines.append(
            f"store {self.sink} {value} [{len(self.results) * THREADS * SLOT}, {align}]"
        )
        self.results.append((label, TYPES.get(to.partition("x")[0], np.uint8)))

    def kernel(self):
        header = 'kernel "k" block=64 lds=4096 (%0 "x": ptr<i8,global>, %1 "y": ptr<i8,global>) {'
        return rocke.parse_ir("\n".join([header, *self.lines, "}"]))

    def check(self, device):
        gpu, outputs = rocke.device(device), []
        for codegen in ("llvm", "direct"):
            binary = rocke.compile_kernel(self.kernel(), arch=gpu.arch, codegen=codegen).hsaco
            out = np.zeros((len(self.results), THREADS, SLOT), np.uint8)
            shape = (THREADS, 1) if self.uniform else (1, THREADS)
            gpu.load(binary)["k"].launch(*shape, [np.stack(self.inputs), out])
            outputs.append(out)
        wrong = []
        for (label, kind), theirs, ours in zip(self.results, *outputs):
            x, y = theirs.view(kind), ours.view(kind)
            with np.errstate(invalid="ignore"):
                same = (x.view(f"u{x.itemsize}") == y.view(f"u{x.itemsize}")) | (
                    (x != x) & (y != y)
                )
            if not same.all():
                wrong.append((label, np.argwhere(~same)[0], x[~same][0], y[~same][0]))
        assert wrong == []
        assert outputs[0].any()


def vector(name, count):
    return name if count == 1 else f"{name}x{count}"


def integers(random, name, count):
    """Of every magnitude, and the extremes."""
    info = np.iinfo(TYPES[name])
    values = random.integers(info.min, info.max, (THREADS, count), TYPES[name], endpoint=True)
    values >>= random.integers(0, info.bits, values.shape).astype(values.dtype)
    values.flat[random.permutation(values.size)[:4]] = info.min + 1, info.max, -1, info.min
    return values


def floats(random, name, count):
    info = ml_dtypes.finfo(TYPES[name])
    values = random.standard_normal((THREADS, count)) * 2.0 ** random.integers(
        -9, 9, (THREADS, count)
    )
    special = [
        0,
        -0.0,
        np.inf,
        -np.inf,
        np.nan,
        info.max,
        info.smallest_subnormal,
        info.tiny,
        2.5,
        -0.5,
    ]
    values.flat[random.permutation(values.size)[: len(special)]] = special
    return values.astype(TYPES[name])


@pytest.mark.parametrize(("uniform", "count"), [(False, 1), (True, 1), (False, 3)])
def test_integer_ops(device, uniform, count):
    p, random = Program(uniform), np.random.default_rng(0)
    for name in INTEGERS:
        t, bits = vector(name, count), np.iinfo(TYPES[name]).bits
        a, b = (p.load(integers(random, name, count), t) for _ in range(2))
        divisors = integers(random, name, count)
        divisors[(divisors == 0) | (divisors == -1)] = 3
        shift = p.load(random.integers(0, bits, (THREADS, count)).astype(TYPES[name]), t)
        for op in ["add", "sub", "mul", "and", "or", "xor", "smin", "smax", "umin", "umax"]:
            for right in (b, p.const(100, t), p.const(4, t)):
                p.keep(op, a, right, to=t)
        for op, by in itertools.product(
            ("shl", "lshr", "ashr"), (shift, p.const(5, t), p.const(bits - 3, t))
        ):
            p.keep(op, a, by, to=t)
        constants = [p.const(value, t) for value in (8, 7, -100)]
        for op, by in itertools.product(
            ("div", "mod", "udiv", "umod"), (p.load(divisors, t), *constants)
        ):
            if bits < 64 or count == 1:
                p.keep(op, a, by, to=t)
        for op in ["eq", "ne", "lt", "le", "gt", "ge", "ult", "ule"]:
            p.keep(f"cmp_{op}", a, b, to=vector("i1", count))
        less = p.op("cmp_lt", a, b, to=vector("i1", count))
        odd = p.op("trunc", b, to=vector("i1", count))
        p.keep("select", less, a, b, to=t)
        p.keep("sext", less, to=t)
        for op in ["and", "or", "xor", "add", "cmp_eq"]:
            p.keep(op, less, odd, to=vector("i1", count))
        for other in INTEGERS:
            wider = INTEGERS.index(other) - INTEGERS.index(name)
            for op in ("zext", "sext") if wider > 0 else ("trunc",) * (wider < 0):
                p.keep(op, a, to=vector(other, count))
        for op, real in itertools.product(("sitofp", "uitofp"), FLOATS):
            p.keep(op, a, to=vector(real, count))
        if bits >= 32 and count == 1:
            for op in ("popcount", "leading_zeros", "trailing_zeros"):
                p.keep(op, a, to=t)
        if t == "i32":
            p.keep("mul_hi", a, b)
            for divisor in (3, 5, 6, 641, 2**31 + 1, -2):
                p.keep("udiv", a, p.const(divisor - 2**32 * (divisor >= 2**31)))
            for outer, inner in [("add", "shl"), ("add", "add"), ("or", "shl"), ("or", "and")]:
                p.keep(outer, p.op(inner, b, p.const(len(p.lines) % 31)), a)
    p.check(device)


@pytest.mark.parametrize("count", [1, 3, 4])
def test_float_ops(device, count):
    p, random = Program(), np.random.default_rng(1)
    for name in FLOATS:
        t = vector(name, count)
        a, b, c = (p.load(floats(random, name, count), t) for _ in range(3))
        one = p.const(int(np.ones(1, TYPES[name]).view(f"i{np.dtype(TYPES[name]).itemsize}")[0]), t)
        minus, size = p.op("fneg", a, to=t), p.op("fabs", b, to=t)
        for op in ["fadd", "fsub", "fmul", "fdiv", "fmin", "fmax", "copysign"]:
            for x, y in ((a, b), (one, c), (minus, size)):
                p.keep(op, x, y, to=t)
        p.keep("fmax", p.op("fmax", a, c, to=t), b, to=t)
        p.keep("fneg", p.op("fmul", minus, c, to=t), to=t)
        p.keep("fma", minus, b, c, to=t)
        for op in ["fneg", "fabs", "floor", "ceil", "rint", "sqrt"]:
            p.keep(op, a, to=t)
        for op in ["eq", "ne", "lt", "le", "gt", "ge"]:
            p.keep(f"fcmp_{op}", a, b, to=vector("i1", count))
        for other in {"f32": ["f16", "bf16"], "f64": ["f16", "bf16", "f32"]}.get(name, []):
            p.keep("fpext", p.keep("fptrunc", a, to=vector(other, count)), to=t)
        for whole in INTEGERS:
            largest = min(np.iinfo(TYPES[whole]).max * 0.9, float(ml_dtypes.finfo(TYPES[name]).max))
            x = p.load((random.uniform(-1, 1, (THREADS, count)) * largest).astype(TYPES[name]), t)
            p.keep("fptosi", x, to=vector(whole, count))
            p.keep("fptoui", p.op("fabs", x, to=t), to=vector(whole, count))
        if t == "f32":
            turns = p.load(random.uniform(-0.5, 0.5, THREADS).astype(np.float32), t)
            for op in ["exp2", "log2", "rcp", "rsqrt", "sin_turns", "cos_turns"]:
                p.keep(op, turns if "turns" in op else a, to=t)
    p.check(device)


def test_vectors_and_memory_at_every_alignment(device):
    p, random = Program(), np.random.default_rng(2)
    own = p.op(
        "advance",
        p.op("lds_address", at=[0], to="ptr<i8,lds>"),
        p.op("mul", p.thread, p.const(SLOT)),
        to="ptr<i8,lds>",
    )
    for t, align in itertools.product(
        ("i8x7", "i16x5", "i32x3", "i64x3", "i32x16"), (1, 2, 4, 8, 16)
    ):
        data = p.load(random.integers(0, 256, (THREADS, SLOT), np.uint8), t, align)
        p.lines.append(f"store {own} {data} [0, {align}]")
        p.keep("load", own, at=[0, align], to=t, align=align)
    data = p.load(random.integers(0, 256, (THREADS, 16), np.uint8), "i8x16")
    pieces = [p.op("slice", data, at=[first], to="i8") for first in random.permutation(16)]
    for t, view in (("i8", data), ("i16", p.op("bitcast", data, to="i16x8"))):
        for first in range(4):
            element = p.keep("slice", view, at=[first], to=t)
            p.lines.append(f"store {own} {element} [0, 16]")
            p.keep("load", own, at=[0, 16], to=t)
    shuffled = p.keep("pack", *pieces, to="i8x16")
    p.keep("slice", p.op("bitcast", shuffled, to="i16x8"), at=[3], to="i16x4")
    p.keep("bitcast", p.op("slice", data, at=[1], to="i8x8"), to="i64")
    once = p.keep("load_once", p.source, at=[0, 16], to="i32x4")
    p.store(once, "i32x4", "store_once")
    p.lines[-1] = p.lines[-1].replace("store", "store_once")
    buffer = p.op("buffer", "%0", p.const(1000), to="buffer")
    for t in ("i8", "i16", "i32", "i32x2", "i32x3", "i32x4"):
        p.keep(
            "buffer_load",
            buffer,
            p.op("add", p.op("mul", p.thread, p.const(16)), p.const(32)),
            to=t,
        )
    p.check(device)


@pytest.mark.parametrize("space", ["global", "lds"])
def test_atomics(device, space):
    p, random = Program(), np.random.default_rng(3)
    pointer = f"ptr<i8,{space}>"
    base = p.op("lds_address", at=[0], to=pointer) if space == "lds" else "%0"
    cell = p.op(
        "advance", base, p.op("add", p.op("mul", p.thread, p.const(SLOT)), p.const(32)), to=pointer
    )
    for t in ("i32", "i64"):
        a, b = (p.load(integers(random, t, 1), t) for _ in range(2))
        for op in [
            "add",
            "smin",
            "smax",
            "umin",
            "umax",
            "and",
            "or",
            "xor",
            "exchange",
            "cas",
            "cas",
        ]:
            p.lines.append(f"atomic_store {cell} {a}")
            expected = [a if len(p.results) % 4 else b] * (op == "cas")
            p.keep(f"atomic_{op}", cell, *expected, b, to=t)
            p.lines.append("fence")
            p.keep("atomic_load", cell, to=t)
    for name, count in [("f32", 1), ("f64", 1), ("f16", 2), ("bf16", 2)]:
        t = vector(name, count)
        x = p.load(random.uniform(1, 9, (THREADS, count)).astype(TYPES[name]), t)
        p.lines += [f"store {cell} {x} [0, 8]", "fence"]
        p.keep("atomic_fadd", cell, x, to=t)
        p.lines.append("fence")
        p.keep("load", cell, at=[0, 8], to=t)
    p.check(device)


def test_ops_across_lanes(device):
    p, random = Program(), np.random.default_rng(4)
    arch = rocke.device(device).arch
    x, y = (p.load(integers(random, "i32", 1), "i32") for _ in range(2))
    for op in ["lane_id", "thread_id_y", "block_id_z", "grid_dim_x", "block_dim_x", "block_dim_y"]:
        p.keep(op)
    p.keep("uniform", x)
    p.keep("opaque", x)
    p.keep("shuffle", x, p.op("and", y, p.const(31)))
    p.keep("read_lane", x, p.const(7))
    less = p.op("cmp_lt", x, y, to="i1")
    for condition in (less, p.op("xor", less, p.const(-1, "i1"), to="i1")):
        p.keep("cmp_ne", p.keep("ballot", condition, to="i64"), p.const(0, "i64"), to="i1")
    for op, attribute in [("butterfly", 21), ("permute_quads", 0x4E), ("rotate_rows", 3)]:
        p.keep(op, p.op("add", x, p.const(attribute)), at=[attribute])
    if arch.startswith("gfx1"):
        p.keep("swap_rows", x)
    for bit in (16, 32) * (arch == "gfx950"):
        p.keep("swap_lanes", x, y, at=[bit], to="i32x2")
    for name in ("fp8e4m3", "bf8e5m2") * (arch != "gfx1151"):
        t = name + "fnuz" * (arch == "gfx942") + "x2"
        reals = p.load(random.uniform(-200, 200, (THREADS, 2)).astype(np.float32), "f32x2")
        p.keep("fp8_to_f32", p.keep("f32_to_fp8", reals, to=t), to="f32x2")
    p.check(device)


PRODUCTS = {
    "gfx942": [
        "mfma_f32_16x16x4_f32 f32 f32 f32x4",
        "mfma_f32_32x32x4_tf32 tf32x2 tf32x2 f32x16",
        "mfma_f32_16x16x32_fp8 fp8e4m3fnuzx8 bf8e5m2fnuzx8 f32x4",
        "mfma_i32_32x32x16_i8 i8x8 i8x8 i32x16",
        "mfma_f32_32x32x8_bf16 bf16x4 bf16x4 f32x16",
    ],
    "gfx950": [
        "mfma_f32_32x32x16_fp8 bf8e5m2x8 fp8e4m3x8 f32x16",
        "mfma_i32_16x16x64_i8 i8x16 i8x16 i32x4",
        "mfma_f32_32x32x16_bf16 bf16x8 bf16x8 f32x16",
        "mfma_scale_f32_16x16x128 i32x8 i32x4 f32x4 1 4 1 2",
        "mfma_scale_f32_32x32x64 i32x6 i32x8 f32x16 2 0 3 0",
    ],
    "gfx1151": [
        "wmma_rdna3_i32_16x16x16_i8 i8x16 i8x16 i32x8",
        "wmma_rdna3_f32_16x16x16_bf16 bf16x16 bf16x16 f32x8",
    ],
    "gfx1201": [
        "wmma_rdna4_i32_16x16x16_i8 i8x8 i8x8 i32x8",
        "wmma_rdna4_f32_16x16x16_fp8 fp8e4m3x8 bf8e5m2x8 f32x8",
    ],
}


def test_matrix_products(device):
    p, random = Program(), np.random.default_rng(5)
    for row in PRODUCTS[rocke.device(device).arch]:
        op, a, b, c, *attributes = row.split()
        # Finite in every format, and the same in both halves of a wave, as RDNA 3 needs.
        data = [
            np.tile(random.integers(0, 256, (16, SLOT), np.uint8) & 0xBB, (4, 1)) for _ in range(3)
        ]
        operands = [p.load(values, t) for values, t in zip(data, (a, b, c))]
        scales = [
            p.load(random.integers(120, 130, (THREADS, 4), np.uint8), "i32") for _ in attributes[:2]
        ]
        p.keep(op, *operands, *scales, at=attributes, to=c)
    p.check(device)


CONTROL = """
%900 %901 %902 = for {low} {high} {step} {x} {y} {flag} : i32 i32 i1 \
(%903: i32, %904: i32, %905: i32, %906: i1) {{
  %907 = cmp_lt %904 {y} : i1
  %908 = if %907 : i32 () {{
    %909 = add %904 %903 : i32
    yield %909
  }} () {{
    %910 = xor %904 %905 : i32
    %911 = if %906 : i32 () {{
      yield %903
    }} () {{
      yield %910
    }}
    yield %911
  }}
  yield %905 %908 %907
}}
%920 %921 = while {high} %900 : i32 i32 (%922: i32, %923: i32) {{
  %924 = cmp_gt %922 {low} : i1
  yield %924
}} (%925: i32, %926: i32) {{
  %927 = sub %925 {step} : i32
  %928 = mul %926 %925 : i32
  yield %927 %928
}}
"""


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize("top", [20, 2**31 - 1])
def test_nested_control_flow_swaps_carried_values_and_stops_before_the_index_wraps(
    device, uniform, top
):
    p, random = Program(uniform), np.random.default_rng(6)
    low, high = (p.load(top - random.integers(0, 30, THREADS, np.int32), "i32") for _ in range(2))
    step = p.load(random.integers(1, 8, THREADS, np.int32), "i32")
    x, y = (p.load(integers(random, "i32", 1), "i32") for _ in range(2))
    flag = p.op("trunc", x, to="i1")
    p.lines.append(CONTROL.format(low=low, high=high, step=step, x=x, y=y, flag=flag))
    for value in ("%900", "%901", "%920", "%921"):
        p.store(value, "i32", value)
    p.keep("zext", "%902")
    p.check(device)


@pytest.mark.parametrize("uniform", [False, True])
def test_values_that_do_not_fit_in_registers_are_spilled(device, uniform):
    p, random = Program(uniform), np.random.default_rng(7)
    t, count = ("i32", 130) if uniform else ("i32x4", 140)
    values = [p.load(integers(random, "i32", 4), t) for _ in range(count)]
    p.lines.append("sync")
    for a, b in zip(values, reversed(values)):
        p.keep("sub", a, b, to=t)
    p.check(device)
    artifact = rocke.compile_kernel(p.kernel(), arch=rocke.device(device).arch, codegen="direct")
    assert ("v_writelane_b32" if uniform else "scratch_store") in artifact.assembly


def test_a_shared_load_is_scalar_only_until_the_kernel_may_have_written(device):
    p = Program(uniform=True)
    before = p.load(np.arange(THREADS, dtype=np.int32), "i32")
    one = p.const(1)
    p.lines += [
        f"for {one} {p.const(4)} {one} (%900: i32) {{",
        f"%901 = load {p.sink} [0, 4] : i32",
        f"%902 = add %901 {before} : i32",
        f"store {p.sink} %902 [0, 4]",
        "yield\n}",
    ]
    p.results.append(("sum", np.int32))
    p.check(device)
    text = str(rocke.machine.select(p.kernel(), rocke.device(device).arch))
    loads = re.findall(r"(\w+)_load_dword %", text)
    assert loads == ["s", "global"]


def test_an_op_with_no_instructions_is_refused_by_name():
    p = Program()
    p.keep("bitcast", p.op("trunc", p.load(np.ones(THREADS), "i8x8"), to="i1x8"), to="i8")
    with pytest.raises(
        rocke.CompileError, match=r'"k" for gfx942.*bitcast\(i1x8\) -> i8.*codegen="llvm"'
    ):
        rocke.compile_kernel(p.kernel(), arch="gfx942", codegen="direct")


@pytest.mark.parametrize("arch", ["sm_90a", "gfx90a"])
def test_other_targets_are_refused(arch):
    with pytest.raises(rocke.CompileError, match=f"which {arch} is not"):
        rocke.compile_kernel(Program().kernel(), arch=arch, codegen="direct")
