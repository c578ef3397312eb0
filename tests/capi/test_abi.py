"""The C ABI, called as a foreign language would call it."""

import ctypes
import re

import numpy as np
import pytest

import c_abi
import rocke
from c_abi import Failure
from helpers import serving
from helpers.serving import (
    KEPT,
    SCALED,
    arguments,
    dltensor,
    geometry,
    parameters,
    pointers,
    scaled,
    tensors,
    whole_numbers,
)
from rocke import _native, recipes
from rocke.core.arch import known_arches

GEMM = "a=f16[24,512] b=f16[512,40] out=f32[24,40] split_k=2"
SMALL = "tile=64x64x32 waves=2x2 atom=16x16x16"


@pytest.fixture(scope="module")
def c():
    return c_abi.engine()


@pytest.fixture(scope="module")
def gpu(c):
    with c.owning("device", c.device_open("emu:MI300X")) as device:
        yield device


@pytest.fixture(scope="module")
def gemm(c):
    with c.owning("op", c.op_find("gemm")) as op:
        yield op


def refused(message):
    return pytest.raises(Failure, match=message)


def test_it_names_its_version_and_registry(c, gpu):
    def names(function):
        return list(iter(map(function, range(1000)).__next__, None))

    assert (c.version(), c.abi_version()) == (rocke.__version__, 1)
    assert names(c.target_name) == list(known_arches())
    assert names(c.family_name) == _native.family_names()
    assert names(c.op_name) == _native.operation_names()
    assert (c.device_name(gpu), c.device_arch(gpu)) == ("emu:gfx942", "gfx942")


@pytest.mark.parametrize(
    ("name", "declared"), c_abi.declarations("base.h", "core.h", "runtime.h", "rocke.h").items()
)
def test_no_function_follows_a_null_pointer(c, name, declared, monkeypatch):
    monkeypatch.setenv("ROCKE_DEVICE", "no such device")
    result, taken = declared
    given = [None if "*" in each else 1 for each in taken]
    value = getattr(c.raw, name)(*given)
    if result == "rocke_status":
        assert value == 1 and "NULL" in c.last_error()
    if taken and "**" in taken[-1]:
        handle = ctypes.c_void_p(8)
        assert getattr(c.raw, name)(*given[:-1], ctypes.byref(handle)) == 1
        assert handle.value is None


def test_a_kernel_goes_from_text_to_a_launch(c, device):
    text = (KEPT / "kernel.ir").read_bytes()
    gpu, kernel = c.device_open(device), c.kernel_read(text, len(text))
    binary = c.kernel_compile(kernel, c.device_arch(gpu))
    assert (
        binary == rocke.compile_kernel(rocke.parse_ir(text.decode()), arch=c.device_arch(gpu)).hsaco
    )
    function = c.function_load(gpu, binary, len(binary), c.kernel_symbol(kernel))
    saved = c.kernel_save(kernel)
    assert recipes.load(saved).lower().encode() == c.kernel_lower(kernel, None, None)
    c.kernel_free(kernel)
    assert scaled(c, gpu, function) == SCALED
    c.device_free(gpu)
    c.function_free(function)


def test_each_kind_of_failure_has_its_status(c, gpu, gemm):
    with refused('VALUE: unknown family "gem"'):
        c.kernel_from_spec("gem", "", None)
    with refused("VALUE: .*LDS"):
        c.kernel_from_spec("gemm", "tile=256x256x128 waves=2x4 atom=32x32x8", "gfx942")
    with refused("TYPE: gemm"):
        c.plan_create(gemm, gpu, "a=i64[8,8] b=i64[8,8]", None)
    with refused("DEVICE: "):
        c.device_open("hip:4000")
    with refused("VALUE: cannot read"):
        c.bundle_open_file(str(KEPT))
    bundle = c.bundle_open_file(str(KEPT / "bundle.cbor"))
    with refused('NOT_FOUND: the bundle has no key "scales"'):
        c.function_from_bundle(bundle, "scales", gpu)
    scale = c.function_from_bundle(bundle, "scale", gpu)
    c.bundle_free(bundle)

    memory = c.memory_allocate(gpu, 8)
    given = arguments(c.memory_address(memory), np.float32(1))
    with refused("KERNEL_FAULT: (?s:.*)scale.py:3"):
        c.function_launch(scale, geometry(1, 64), *given, None)
    with refused("TYPE: .*takes 2 arguments"):
        c.function_launch(scale, geometry(1, 64), given[0], 1, None)
    with refused("VALUE: .*4294967360 threads"):
        c.function_launch(scale, geometry(2**26 + 1, 64), *given, None)
    with refused("VALUE: 8 bytes at offset 18446744073709551612 do not fit"):
        c.memory_write(memory, 2**64 - 4, bytes(8), 8, None)
    c.memory_free(memory)
    c.function_free(scale)


class Builder:
    """rocke_builder_* on lists."""

    def __init__(self, c):
        self.c, self.handle = c, c.builder_create("built", None, 64)

    def one(self, name, *given):
        value = ctypes.c_uint64()
        getattr(self.c, f"builder_{name}")(self.handle, *given, ctypes.byref(value))
        return value.value

    def op(self, name, *operands, attributes=(), type=None):
        numbers = (ctypes.c_int64 * len(attributes))(*attributes)
        return self.one("op", name, *self._list(operands), numbers, len(numbers), type)

    def begin(self, name, *operands):
        self.c.builder_begin(self.handle, name, *self._list(operands))

    def close(self, *yields):
        self.c.builder_close(self.handle, *self._list(yields))

    def take(self, step, count):
        values, _ = self._list([0] * count)
        getattr(self.c, f"builder_{step}")(self.handle, values, count)
        return list(values)

    def _list(self, values):
        return (ctypes.c_uint64 * len(values))(*values), len(values)


def test_a_built_kernel_with_control_flow_runs_despite_refused_calls(c, gpu):
    b, other = Builder(c), Builder(c)
    x, factor = b.one("parameter", "x", "ptr<f32,global>"), b.one("parameter", "factor", "f32")
    zero, one, three, four = (b.one("integer", n, "i32") for n in (0, 1, 3, 4))
    offset = b.op("mul", b.op("thread_id_x"), four)
    place, lds = b.op("advance", x, offset), b.op("advance", b.one("lds", "f32", 64), offset)
    b.op("store", lds, b.op("load", place, attributes=(0, 4), type="f32"), attributes=(0, 4))
    old = b.op("load", lds, attributes=(0, 4), type="f32")
    with refused("not a value of this builder"):
        b.op("add", one, other.one("integer", 1, "i32"))
    with refused("add"):
        b.op("add", one, factor)
    with refused("close is out of order"):
        b.close()

    b.begin("for", zero, four, one, b.one("real", 0.0, "f32"))  # adds `old` in three rounds of four
    with refused("between regions"):
        b.op("lane_id")
    with refused("count is 1, but this gives 2"):
        b.take("open", 1)
    index, total = b.take("open", 2)
    b.begin("if", b.op("cmp_lt", index, three))
    b.take("open", 0)
    b.close(more := b.op("fadd", total, old))
    with refused("end is out of order"):
        b.take("end", 1)
    b.take("open", 0)
    with refused("made inside a loop or branch"):
        b.close(more)
    with refused(r"must yield \(f32\)"):
        b.close(index)
    b.close(total)
    b.close(*b.take("end", 1))
    with refused("inside a loop"):
        c.builder_finish(b.handle)
    b.op("store", place, *b.take("end", 1), attributes=(0, 4))

    kernel = c.builder_finish(b.handle)
    c.builder_free(b.handle), c.builder_free(other.handle)
    assert str(rocke.parse_ir(text := c.kernel_print(kernel).decode())) == text
    binary = c.kernel_compile(kernel, "gfx942")
    assert scaled(c, gpu, c.function_load(gpu, binary, len(binary), None)) == SCALED


def test_an_op_runs_on_strided_dlpack_tensors(c, gemm, device):
    a, b = whole_numbers(19, 67)[:, 1::2], whole_numbers(21, 33).T
    bias, out = whole_numbers(21), np.full((19, 21), np.nan, np.float32)
    with c.owning("device", c.device_open(device)) as gpu:
        given = tensors(a=a, b=b, bias=bias, out=out)
        c.op_run(gemm, gpu, *given, "alpha=2 activation=relu", None)
    np.testing.assert_array_equal(out, np.maximum(2 * a.astype(float) @ b + bias, 0))


def test_an_op_refuses_bad_tensors(c, gpu, gemm):
    a, out = whole_numbers(8, 8), np.zeros((8, 8), np.float32)
    for message, given, options in [
        (r"out is missing.*float16.*\(8, 8\)", {"a": a, "b": a}, None),
        ("shares memory", {"a": a, "b": a, "out": a}, None),
        ("cannot use b: .*DLPack code 5", {"a": a, "b": dltensor(a, code=5), "out": out}, None),
        ("cannot use b: .*-1 axes", {"a": a, "b": dltensor(a, ndim=-1), "out": out}, None),
        ("cannot use a: .*no memory", {"a": dltensor(a, data=None), "b": a, "out": out}, None),
        ("hip:3", {"a": dltensor(a, device_type=10, device_id=3), "b": a, "out": out}, None),
        ('"c"', {"a": a, "b": a, "c": out}, None),
        ("gamma", {"a": a, "b": a, "out": out}, "gamma=1"),
        ("options name a tensor", {"a": a, "b": a}, "out=f32[8,8]"),
    ]:
        with refused(message):
            c.op_run(gemm, gpu, *tensors(**given), options, None)


def test_a_plan_runs_on_raw_pointers_with_a_dirty_workspace(c, gpu, gemm):
    a, b, out = whole_numbers(24, 512), whole_numbers(512, 40), np.zeros((24, 40), np.float32)
    plan = c.plan_create(gemm, gpu, GEMM, None)
    assert c.plan_problem(plan) == GEMM
    assert (size := c.plan_workspace_size(plan)) > 0
    workspace = np.empty(size, np.uint8)
    for _ in range(2):
        workspace[:], out[:] = 0xFF, np.nan
        c.plan_launch(plan, *pointers(a=a, b=b, out=out), workspace.ctypes.data, size, None)
        np.testing.assert_array_equal(out, a.astype(float) @ b)

    for message, given, room in [
        (f"has {size - 1} bytes, and the plan needs {size}", {"out": out}, size - 1),
        ("pointer for out is missing", {}, size),
        ("out is NULL", {"out": 0}, size),
        (r"Make one with \+4 after out's shape", {"out": out.ctypes.data + 4}, size),
        ("bias is not in the plan", {"out": out, "bias": a}, size),
    ]:
        with refused(message):
            c.plan_launch(plan, *pointers(a=a, b=b, **given), workspace.ctypes.data, room, None)
    c.plan_free(plan)


def test_a_recipe_lists_and_checks_its_parameters(c):
    recipe, count = c.recipe_read_file(str(KEPT / "program.json")), ctypes.c_size_t()
    first = c.recipe_parameters(recipe, ctypes.byref(count))
    listed = (serving.Parameter * count.value).from_address(first)
    assert [(p.name, p.text, p.integer) for p in listed[2:]] == [
        (b"DEGREE", None, 2),
        (b"SIGNS", b"plus", 0),
    ]
    with refused('TYPE: parameter "DEGREE" is an integer'):
        c.recipe_replay(recipe, None, *parameters(DEGREE="2"))
    with refused('VALUE: .*no parameter "degree". It has: x, out, DEGREE, SIGNS'):
        c.op_from_recipe(recipe, *parameters(degree=2))
    c.recipe_free(recipe)


def test_a_library_recipe_launches_the_kernel_of_its_parameters(c, gpu):
    a, b, out = whole_numbers(70, 40), whole_numbers(72, 40).T, np.full((70, 72), np.nan, "f2")
    plan = rocke.ops.explain(rocke.ops.gemm, a, b, config=SMALL, arch="gfx942")
    file = recipes.Recipe.of(plan).to_cbor()
    op = c.op_from_recipe(c.recipe_read(file, len(file)), *parameters(tile_m=32))
    assert "tile=32x64x32" in c.plan_config(c.plan_create(op, gpu, plan.call[5:], None))
    c.op_run(op, gpu, *tensors(a=a, b=b, out=out), None, None)
    np.testing.assert_array_equal(out, a.astype(float) @ b)


def test_an_op_from_a_bundle_uses_only_the_bundles_code(c, gpu, tmp_path):
    entries = {"cubic": recipes.load(KEPT / "program.cbor").bind(DEGREE=3)}
    recipes.Bundle.create(tmp_path / "b", entries, calls=[f"gemm {GEMM}"], arches=["gfx942"])
    file = (tmp_path / "b").read_bytes()
    bundle = c.bundle_open_memory(file, len(file))
    gemm, cubic = c.op_from_bundle(bundle, "gemm"), c.op_from_bundle(bundle, "cubic")
    with refused("NOT_FOUND: .*neither a key of the bundle nor one of the ops"):
        c.op_from_bundle(bundle, "quartic")
    c.bundle_free(bundle)

    a, b, out = whole_numbers(9, 512), whole_numbers(512, 16), np.full((9, 16), np.nan, "f4")
    c.op_run(gemm, gpu, *tensors(a=a, b=b, out=out), "split_k=2", None)
    np.testing.assert_array_equal(out, a.astype(float) @ b)
    x, y = whole_numbers(300, dtype=np.float32), np.full(300, np.nan, np.float32)
    c.op_run(cubic, gpu, *tensors(x=x, out=y), None, None)
    np.testing.assert_array_equal(y, 1 + x + x**2 + x**3)

    with refused("NOT_FOUND: .*no kernel that runs.*Add this call"):
        c.plan_create(gemm, gpu, GEMM.replace("f16", "bf16"), None)
    with refused("NOT_FOUND: .*DEGREE=4"):
        c.op_run(cubic, gpu, *tensors(x=x, out=y), "DEGREE=4", None)
    with refused("NOT_FOUND: the bundle has no code for gfx950; it has code for gfx942"):
        c.plan_create(gemm, c.device_open("emu:gfx950"), GEMM, None)


def test_the_manual_names_every_function():
    manual = (serving.CHECKOUT / "docs/c-api.md").read_text()
    declared = c_abi.declarations("base.h", "core.h", "runtime.h", "rocke.h")
    named = set(re.findall(r"rocke_\w+", manual))
    assert {name for name in declared if not name.endswith("_free")} - named == set()
