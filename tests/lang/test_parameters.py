"""Optional tensors, real constants and functions as constants, called and from files."""

import json
import math
import struct
import warnings
from collections.abc import Callable
from typing import Annotated

import numpy as np
import pytest

import c_abi
import rocke
import rocke.lang as rk
from helpers.serving import tensors
from rocke.recipes import Bundle, Recipe, load

X = np.linspace(-3, 3, 100, dtype=np.float32)
EMULATOR = "emu:gfx942"


def cube(x):
    return x * x * x


@rk.kernel
def fused(
    x: rk.Tensor1,
    out: rk.Tensor[1],
    bias: rk.Tensor1 | None = None,
    SCALE: rk.Const[float] = 1.0,
    ACTIVATION: rk.Const[Callable | None] = rk.relu,
):
    for at in rk.tiles(out.shape, 128):
        y = x.load(at, 128) * SCALE
        if bias is not None:
            y += bias.load(at, 128)
        out.store(at, y if ACTIVATION is None else ACTIVATION(y))


def result(device, **keywords):
    out = np.full_like(X, np.nan)
    fused(X, out, device=device, **keywords)
    return out


def test_an_optional_tensor_has_a_kernel_for_each_case(device):
    np.testing.assert_array_equal(result(device), np.maximum(X, 0))
    np.testing.assert_array_equal(result(device, bias=X + 1), np.maximum(X + (X + 1), 0))
    np.testing.assert_array_equal(result(device, bias=None), np.maximum(X, 0))


def test_each_spelling_of_an_optional_tensor():
    @rk.kernel
    def count(
        out, a: rk.Tensor[rk.f32, 1] | None, b: None | rk.Tensor, c: rk.Tensor2 = None, d=None
    ):
        out[0] = sum(each is None for each in (a, b, c, d))

    out = np.zeros(1, np.int32)
    count(out, None, None, device=EMULATOR)
    assert out[0] == 4
    count(out, X, None, d=X.copy(), device=EMULATOR)
    assert out[0] == 2
    with pytest.raises(TypeError, match="a must hold float32"):
        count(out, X.astype(np.float16), None, device=EMULATOR)
    with pytest.raises(TypeError, match="out must be an array"):
        count(None, None, None, device=EMULATOR)


def test_using_a_tensor_that_is_none_names_the_line():
    @rk.kernel
    def careless(out, bias=None):
        out.store(0, bias.load(0, 64))

    with pytest.raises(TypeError, match=r"(?s)test_parameters.py:\d+: .*None.*bias.load"):
        careless(X.copy(), device=EMULATOR)


def test_tensors_that_overlap_after_an_absent_one_stay_in_order(device):
    @rk.kernel
    def shift(unused: rk.Tensor | None, other, x, out):
        for i in range(rk.thread_id(), x.shape[0], rk.thread_count()):
            out[i] = x[i + 1]

    x = np.arange(1000, dtype=np.int32)
    shift(None, x.copy(), x, x, device=device)
    assert x.tolist() == [*range(1, 1000), 0]


@rk.kernel
def put(out: Annotated[rk.Tensor1, rk.f64], VALUE: rk.Const[float]):
    out[0] = VALUE


@pytest.mark.parametrize("value", [0.1, 1e300, 5e-324, -0.0, -math.inf, math.nan, 3, np.float16(2)])
def test_a_real_constant_keeps_all_its_digits(value):
    out = np.ones(1)
    put(out, value, device=EMULATOR)
    assert out.tobytes() == struct.pack("d", value)
    replayed = load(Recipe.of(put, VALUE=1.0).to_cbor()).build("gfx942", VALUE=value)
    assert rocke.print_ir(replayed) == rocke.print_ir(put.build("gfx942", VALUE=value))


def test_a_real_constant_is_known_at_compile_time():
    @rk.kernel
    def sized(out, SHARE: rk.Const = 0.5):
        out.store(0, rk.full(int(SHARE * 64), 1.0))

    out = np.zeros(64, np.float32)
    sized(out, device=EMULATOR)
    assert out.sum() == 32
    with pytest.raises(TypeError, match=r"SHARE must be a real number, not \[1\]"):
        sized(out, [1], device=EMULATOR)
    with pytest.raises(ValueError, match="SHARE must be a real number"):
        sized(out, "half", device=EMULATOR)


def test_a_function_constant_is_inlined(device):
    np.testing.assert_array_equal(result(device, ACTIVATION=None, SCALE=2), 2 * X)
    np.testing.assert_array_equal(result(device, ACTIVATION=cube), cube(X))
    np.testing.assert_array_equal(result(device, ACTIVATION=rk.floor), np.floor(X))


def test_functions_of_one_name_are_told_apart():
    def relu(x):
        return -x

    np.testing.assert_array_equal(result(EMULATOR, ACTIVATION=relu), -X)
    for step in (1, 2):
        given = result(EMULATOR, ACTIVATION=lambda x: x + step)  # noqa: B023
        np.testing.assert_array_equal(given, X + step)


def test_a_function_constant_follows_its_outer_names():
    def shifted(x):
        return x + amount

    for amount in (1, 2):
        np.testing.assert_array_equal(result(EMULATOR, ACTIVATION=shifted), X + amount)


def test_what_is_no_function_of_a_kernel_is_refused():
    with pytest.raises(TypeError, match="ACTIVATION must be a function written in Python"):
        result(EMULATOR, ACTIVATION=np.tanh)
    with pytest.raises(ValueError, match='ACTIVATION is "rleu", but must be none or a function'):
        result(EMULATOR, ACTIVATION="rleu")
    with pytest.raises(ValueError, match='ACTIVATION is "print"'):
        result(EMULATOR, ACTIVATION=print)


def test_a_recipe_replays_each_kind_of_parameter():
    recipe = load(Recipe.of(fused, ACTIVATION=cube, SCALE=0.1).to_json().encode())
    assert {
        "ACTIVATION": "cube",
        "SCALE": "0.1",
        "bias": "none",
    }.items() <= recipe.parameters.items()
    cases = [{}, {"ACTIVATION": rk.gelu}, {"ACTIVATION": None, "SCALE": 2}, {"bias": "f32:u:4"}]
    texts = [rocke.print_ir(recipe.build("gfx942", **case)) for case in cases]
    for case, text in zip(cases, texts):
        direct = fused.build("gfx942", **{"ACTIVATION": cube, "SCALE": 0.1} | case)
        assert text == rocke.print_ir(direct)
    assert len(set(texts)) == len(cases)
    with pytest.raises(TypeError, match="Give ACTIVATION to Recipe.of.*cube"):
        recipe.bind(ACTIVATION=lambda x: x)


def test_a_recipe_that_names_a_missing_function_is_refused():
    file = json.loads(Recipe.of(fused, ACTIVATION=cube).to_json())
    file["program"]["parameters"][-1]["choices"]["cube"] = 7
    with pytest.raises(ValueError, match='no function "cube"'):
        load(json.dumps(file).encode())


def test_an_epilogue_has_its_constants():
    @rk.kernel
    def scaled(x, SCALE: rk.Const[float] = 0.5, THEN: rk.Const[Callable] = cube):
        return THEN(x * SCALE)

    a = np.ones((16, 16), np.float16)
    assert (rocke.ops.gemm(a, a, epilogue=scaled, device=EMULATOR) == 512).all()


def test_an_annotation_gives_a_scalar_its_type():
    @rk.kernel
    def wide(out, n: Annotated[int, rk.i64]):
        out[0] = n

    out = np.zeros(1, np.int64)
    wide(out, 2**40, device=EMULATOR)
    assert out[0] == 2**40


def test_only_tensors_and_functions_may_be_none():
    @rk.kernel
    def faulty(out, n: int | None = None):
        pass

    with pytest.raises(TypeError, match="Only a tensor or a function may be None"):
        faulty.build()


def test_a_kernel_that_spills_says_so_once(device):
    @rk.kernel
    def hungry(x, out, COUNT: rk.Const[int]):
        rk.waves(1024 // rk.target.wave_size)
        held = [x.load(i * 4096, 4096) for i in range(COUNT)]
        for _ in range(out.shape[0]):
            held = [held[i - 1] * 0.5 + held[i] for i in range(COUNT)]
        out.store(0, sum(held))

    x, out = np.ones(70 * 4096, np.float32), np.zeros(2, np.float32)
    line = hungry.__wrapped__.__code__.co_firstlineno + 1
    said = rf"test_parameters.py:{line}: the kernel hungry spills .* \d+ bytes.*smaller tiles"
    with pytest.warns(rocke.SpillWarning, match=said) as caught:
        hungry(x, out, 70, device=device)
    assert len(caught) == 1 and (out == 70 * 2.25).all()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        hungry(x, out, 70, device=device)
        hungry(x[:-4], out, 70, device=device)
        hungry(x, out, 2, device=device)


def test_a_bundle_has_each_case_that_a_problem_names(tmp_path):
    plain = "x=f32[7] out=f32[7]"
    problems = {"fused": [plain, f"{plain} bias=f32[7] ACTIVATION=none SCALE=2.0"]}
    entries = {"fused": Recipe.of(fused, ACTIVATION=cube)}
    Bundle.create(tmp_path / "b", entries, arches=["gfx942"], problems=problems)
    c, out = c_abi.engine(), np.full_like(X, np.nan)
    op = c.op_from_bundle(c.bundle_open_file(str(tmp_path / "b")), "fused")
    gpu = c.device_open(EMULATOR)
    c.op_run(op, gpu, *tensors(x=X[:50], out=out[:50]), None, None)
    np.testing.assert_array_equal(out[:50], cube(X[:50]))
    c.op_run(op, gpu, *tensors(x=X, out=out, bias=X + 1), "ACTIVATION=none SCALE=2", None)
    np.testing.assert_array_equal(out, 2 * X + (X + 1))
    with pytest.raises(c_abi.Failure, match=r"NOT_FOUND.*--problem .*bias=f32\[100\]"):
        c.op_run(op, gpu, *tensors(x=X, out=out, bias=X + 1), None, None)
