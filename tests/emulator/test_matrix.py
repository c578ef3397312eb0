"""Matrix instructions against outside evidence: AMD's layouts, MI300X captures and mmasim."""

import ctypes
import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocke
from emulator.building import on_registers, reference_data, wave_size


def element_type(name, arch):
    fnuz = arch == "gfx942"
    return np.dtype(
        {
            "f64": np.float64,
            "f32": np.float32,
            "xf32": np.float32,
            "f16": np.float16,
            "bf16": ml_dtypes.bfloat16,
            "fp8": ml_dtypes.float8_e4m3fnuz if fnuz else ml_dtypes.float8_e4m3fn,
            "bf8": ml_dtypes.float8_e5m2fnuz if fnuz else ml_dtypes.float8_e5m2,
            "i32": np.int32,
            "i8": np.int8,
            "iu8": np.int8,
            "iu4": np.int8,
        }[name]
    )


def bits_of(values):
    return values.view(f"u{values.itemsize}").astype(np.uint64)


@dataclass
class Layout:
    """places[lane, slot] is the row and column in bits fields[slot] of a lane's registers."""

    places: np.ndarray
    fields: list[tuple[int, int]]

    @classmethod
    def published(cls, entry):
        fields = []
        for slot in entry["slots"]:
            register, high, low = re.fullmatch(r"v(\d+)(?:\.\[(\d+):(\d+)\])?", slot).groups()
            fields.append((32 * int(register) + int(low or 0), int(high or 31) - int(low or 0) + 1))
        return cls(np.array(entry["lanes"]), fields)

    @classmethod
    def packed(cls, place, slots, bits):
        places = [[place(lane, slot) for slot in range(slots)] for lane in range(64)]
        return cls(np.array(places), [(bits * slot, bits) for slot in range(slots)])

    @property
    def registers(self):
        return (sum(self.fields[-1]) + 31) // 32

    @property
    def shape(self):
        return tuple(self.places.max((0, 1)) + 1)

    def scatter(self, matrix):
        held = bits_of(matrix)[self.places[..., 0], self.places[..., 1]].astype(object)
        lanes = sum((held[:, i] & 2**bits - 1) << at for i, (at, bits) in enumerate(self.fields))
        return [(lanes >> 32 * i & 2**32 - 1).astype(np.uint32) for i in range(self.registers)]

    def gather(self, registers, dtype):
        lanes = sum(row.astype(object) << 32 * i for i, row in enumerate(registers))
        matrix = np.zeros(self.shape, f"u{dtype.itemsize}")
        for slot, (at, bits) in enumerate(self.fields):
            matrix[tuple(self.places[:, slot].T)] = lanes >> at & 2**bits - 1
        return matrix.view(dtype)


def multiply(arch, name, layouts, a, b, c, rest="", more=None, **options):
    inputs, operands = dict(more or {}), []
    for first, layout, matrix in zip((8, 24, 40), layouts, (a, b, c)):
        inputs |= dict(enumerate(layout.scatter(matrix), first))
        count = layout.registers
        operands.append(f"v[{first}:{first + count - 1}]" if count > 1 else f"v{first}")
    body = f"{name} {', '.join([operands[2], *operands])} {rest}"
    results = on_registers(body, arch, inputs, range(40, 40 + layouts[2].registers), **options)
    return layouts[2].gather(results, c.dtype)


def types_of(name, arch):
    d, a, b = re.match(r"v_\w+?_(\w+?)_\d+x\d+x\d+_?([a-z]+\d+)(?:_([fb][pf]8))?", name).groups()
    return [element_type(type_name, arch) for type_name in (a, b or a, d)]


def mfma_layouts(size, depth, bits, run=None):
    """One block of a CDNA atom, as the instruction set guide describes it."""
    groups = 64 // size
    run = run or depth // groups

    def k(lane, slot):
        return slot // run * run * groups + lane // size * run + slot % run

    def result(lane, slot):
        return slot // 4 * 4 * groups + lane // size * 4 + slot % 4, lane % size

    return [
        Layout.packed(lambda lane, slot: (lane % size, k(lane, slot)), depth // groups, bits),
        Layout.packed(lambda lane, slot: (k(lane, slot), lane % size), depth // groups, bits),
        Layout.packed(result, size * size // 64, 32),
    ]


def small_integers(rng, layouts, types):
    return [rng.integers(-3, 4, x.shape).astype(dtype) for x, dtype in zip(layouts, types)]


def wide(array):
    return array.astype(np.float64)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx1151", "gfx1201"])
def test_lane_layouts_are_those_of_amds_calculator(arch, rng):
    published = reference_data(f"lane_layouts/{arch}.json")
    assert len(published) >= 6
    for name, entry in published.items():
        layouts = [Layout.published(entry[operand]) for operand in "ABD"]
        assert len(layouts[0].places) == wave_size(arch)
        a, b, c = small_integers(rng, layouts, types_of(name, arch))
        d = multiply(arch, name, layouts, a, b, c, "neg_lo:[1,1,0]" if "_iu" in name else "")
        assert_array_equal(wide(d), wide(a) @ wide(b) + wide(c), name)


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        ("gfx942", "v_mfma_f32_16x16x32_bf8_fp8"),
        ("gfx942", "v_mfma_f32_32x32x16_fp8_bf8"),
        ("gfx950", "v_mfma_f32_16x16x32_bf8_bf8"),
        ("gfx950", "v_mfma_f32_16x16x32_bf16"),
        ("gfx950", "v_mfma_f32_32x32x16_f16"),
        ("gfx950", "v_mfma_i32_16x16x64_i8"),
        ("gfx950", "v_mfma_i32_32x32x32_i8"),
    ],
)
def test_other_atoms(arch, name, rng):
    size, _, depth = map(int, name.split("_")[3].split("x"))
    types = types_of(name, arch)
    layouts = mfma_layouts(size, depth, 8 * types[0].itemsize)
    a, b, c = small_integers(rng, layouts, types)
    assert_array_equal(multiply(arch, name, layouts, a, b, c), wide(a) @ wide(b) + c)


@pytest.mark.parametrize(
    ("arch", "name", "rest", "first_bit"),
    [
        ("gfx942", "f32_16x16x32_f16", "abid:3", 24),
        ("gfx942", "f32_32x32x16_bf16", "cbsz:1 abid:3", 0),
        ("gfx942", "i32_16x16x64_i8", "abid:1", 16),
        ("gfx942", "f32_32x32x32_fp8_bf8", "", 0),
        ("gfx950", "f32_16x16x64_bf16", "abid:1", 16),
        ("gfx950", "f32_32x32x32_f16", "", 0),
        ("gfx950", "f32_16x16x128_bf8_fp8", "abid:1", 0),
        ("gfx950", "i32_32x32x64_i8", "", 0),
    ],
)
def test_sparse_atoms_keep_two_of_every_four(arch, name, rest, first_bit, rng):
    name = f"v_smfmac_{name}"
    size, depth = map(int, re.search(r"x(\d+)x(\d+)", name).groups())
    types = types_of(name, arch)
    bits = 8 * types[0].itemsize
    _, *layouts = mfma_layouts(size, depth, bits, 128 // bits)
    layouts.insert(0, mfma_layouts(size, depth // 2, bits)[0])
    kept, b, c = small_integers(rng, layouts, types)
    positions = np.sort(rng.random((size, depth // 4, 4)).argsort()[..., :2])
    a = np.zeros((size, depth // 4, 4))
    np.put_along_axis(a, positions, wide(kept).reshape(positions.shape), 2)
    (words,) = mfma_layouts(size, depth // 2, 2)[0].scatter(positions.reshape(size, -1))
    inputs = {1: words << first_bit}
    for first, layout, matrix in zip((8, 24, 40), layouts, (kept, b, c)):
        inputs |= dict(enumerate(layout.scatter(matrix), first))
    last = [first + layout.registers - 1 for first, layout in zip((8, 24, 40), layouts)]
    body = f"{name} v[40:{last[2]}], v[8:{last[0]}], v[24:{last[1]}], v1 {rest}"
    d = layouts[2].gather(on_registers(body, arch, inputs, range(40, last[2] + 1)), c.dtype)
    assert_array_equal(wide(d), a.reshape(size, depth) @ wide(b) + wide(c))


def test_double_precision_atom(rng):
    layouts = mfma_layouts(16, 4, 64)[:2]
    layouts.append(Layout.packed(lambda lane, slot: (4 * slot + lane // 16, lane % 16), 4, 64))
    a, b, c = (wide(rng.integers(-(2**24), 2**24, x.shape)) for x in layouts)
    assert_array_equal(multiply("gfx942", "v_mfma_f64_16x16x4_f64", layouts, a, b, c), a @ b + c)


SCALED_FORMATS = [
    (ml_dtypes.float8_e4m3fn, 8),
    (ml_dtypes.float8_e5m2, 8),
    (ml_dtypes.float6_e2m3fn, 6),
    (ml_dtypes.float6_e3m2fn, 6),
    (ml_dtypes.float4_e2m1fn, 4),
]


@pytest.mark.parametrize(("size", "depth"), [(16, 128), (32, 64)])
@pytest.mark.parametrize("formats", [(0, 1), (2, 3), (4, 4), (3, 0)])
def test_scaled_atoms_take_a_scale_for_each_32_elements(size, depth, formats, rng):
    types, widths = zip(*(SCALED_FORMATS[i] for i in formats))
    layouts = [mfma_layouts(size, depth, w, 16 if w == 8 else 32)[i] for i, w in enumerate(widths)]
    layouts.append(mfma_layouts(size, depth, 8)[2])
    a, b, c = small_integers(rng, layouts, [*types, np.float32])
    scales = rng.integers(125, 130, (2, 64))
    rest = f", v1, v2 op_sel:[1,0,0] op_sel_hi:[0,1,0] cbsz:{formats[0]} blgp:{formats[1]}"
    name = f"v_mfma_scale_f32_{size}x{size}x{depth}_f8f6f4"
    d = multiply("gfx950", name, layouts, a, b, c, rest, {1: scales[0] << 8, 2: scales[1] << 16})
    left, right = np.repeat(2.0 ** (scales - 127).reshape(2, -1, size), 32, 1)
    assert_array_equal(d, (wide(a) * left.T) @ (wide(b) * right) + c)


@pytest.mark.parametrize(
    ("arch", "expected"),
    [("gfx942", [0.5, 1, 224, 240, np.nan]), ("gfx950", [1, 2, 448, np.nan, 0])],
)
def test_fp8_family_follows_the_gpu(arch, expected):
    a, b = np.zeros((16, 32), np.uint8), np.ones((32, 16), element_type("fp8", arch))
    a[:5, 0] = 0x38, 0x40, 0x7E, 0x7F, 0x80
    c = np.zeros((16, 16), np.float32)
    d = multiply(arch, "v_mfma_f32_16x16x32_fp8_fp8", mfma_layouts(16, 32, 8), a, b, c)
    assert_array_equal(d[:5, 0], expected)


def test_xf32_truncates_and_f16_keeps_subnormals():
    c = np.zeros((16, 16), np.float32)
    a, b = np.full((16, 8), 1 + 2**-10 + 0.99 * 2**-10, np.float32), np.ones((8, 16), np.float32)
    d = multiply("gfx942", "v_mfma_f32_16x16x8_xf32", mfma_layouts(16, 8, 32), a, b, c)
    assert (d == 8 + 2**-7).all()
    a, b = np.full((16, 16), 2**-24, np.float16), np.ones((16, 16), np.float16)
    d = multiply("gfx942", "v_mfma_f32_16x16x16_f16", mfma_layouts(16, 16, 16), a, b, c)
    assert (d == 2**-20).all()


def test_exact_mode_matches_an_mi300x_and_the_fast_mode_does_not():
    captures = reference_data("mi300x_mfma_f32_16x16x16_f16.json")

    def floats(key):
        words = np.vectorize(lambda text: int(text, 16))([case[key] for case in captures])
        return words.astype(np.uint32).view(np.float32)

    count = len(captures)
    a, b = np.zeros((2, 16, 16), np.float16)
    c = np.zeros((16, 16), np.float32)
    a[:count], b[:count], c[range(count), range(count)] = floats("a"), floats("b"), floats("c")
    matches = {}
    for exact in (True, False):
        layouts = mfma_layouts(16, 16, 16)
        d = multiply("gfx942", "v_mfma_f32_16x16x16_f16", layouts, a, b.T, c, exact=exact)
        matches[exact] = (bits_of(d.diagonal()[:count]) == bits_of(floats("d"))).sum()
    assert matches[True] == count > matches[False]


@pytest.mark.parametrize(
    "suffix",
    [
        *("16x16x16_f16", "32x32x8_f16", "16x16x16_bf16", "32x32x8_bf16"),
        *("16x16x8_xf32", "32x32x4_xf32", "16x16x32_fp8_fp8", "16x16x32_bf8_bf8"),
        *("32x32x16_fp8_bf8", "32x32x16_bf8_fp8"),
    ],
)
def test_exact_mode_matches_mmasim(suffix, rng):
    torch = pytest.importorskip("torch")
    # mmasim's extension counts on an OpenMP library, which some builds of PyTorch keep private.
    ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
    model = pytest.importorskip("mmasim.amd.sim").MFMA("CDNA3", f"f32_{suffix}")
    name = f"v_mfma_f32_{suffix}"
    types = types_of(name, "gfx942")
    layouts = mfma_layouts(model.m, model.k, 8 * types[0].itemsize)

    def operand(shape, dtype, spread):
        if spread is None:
            return np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        values = rng.standard_normal(shape) * 2.0 ** rng.integers(-spread, 3, shape)
        return (values * (rng.random(shape) < 0.9)).astype(dtype)

    for spread in (0, 4, 12, 30, 150, None) * 3:
        a, b, c = (operand(x.shape, dtype, spread) for x, dtype in zip(layouts, types))
        d = multiply("gfx942", name, layouts, a, b, c, exact=True)
        given = zip((a, b, c), (model.a_type, model.b_type, model.c_type))
        expected = model(*(torch.tensor(x.view(np.uint8)).view(t) for x, t in given)).numpy()
        # mmasim's fp8 model can lose a NaN between two groups of products.
        expected[np.isnan(a.astype(np.float32)).any(1)] = np.nan
        expected[:, np.isnan(b.astype(np.float32)).any(0)] = np.nan
        expected[np.isnan(c)] = np.nan
        assert_array_equal(np.isnan(d), np.isnan(expected))
        assert_array_equal(bits_of(d)[~np.isnan(d)], bits_of(expected)[~np.isnan(d)])


def test_exact_mode_is_refused_where_the_arithmetic_is_unknown():
    with pytest.raises(ValueError, match="gfx942 only"):
        rocke.open_emulator("gfx950", exact=True)
