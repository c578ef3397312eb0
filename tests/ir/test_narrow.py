"""Conversions of 8-bit floats, by both code generators, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import rocke
from helpers.devices import skip_unless_served
from rocke import ops

F32 = np.dtype(np.float32)
FORMATS = [
    np.dtype(getattr(ml_dtypes, f"float8_{name}"))
    for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
]


@pytest.fixture(params=["llvm", "direct"])
def how(request, device):
    if request.param == "direct":
        skip_unless_served(device, "direct")
    return {"device": device, "codegen": request.param}


def assert_same(got, wanted):
    """Bit for bit, but any NaN will do for another."""
    is_nan = np.isnan(wanted.astype(F32))
    assert np.array_equal(np.isnan(got.astype(F32)), is_nan)
    assert got[~is_nan].tobytes() == wanted[~is_nan].tobytes()


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_byte_is_widened_in_every_place_of_a_word(how, dtype):
    codes = (np.arange(4 * 257 + 12) % 257).astype(np.uint8).view(dtype)
    for each in (codes, codes[:777:3]):
        assert_same(ops.cast(each, F32, **how), each.astype(F32))


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_rounding_overflow_and_nan(how, dtype, saturate):
    # With four bits of fraction, these include each tie, the infinities and NaNs of both signs.
    ties = np.arange(0, 1 << 16, 8, dtype=np.uint32) << 16
    x = np.concatenate([ties, ties + 1, ties - 1]).view(F32)
    largest = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(invalid="ignore"):
        wanted = (np.clip(x, -largest, largest) if saturate else x).astype(dtype)
    got = ops.cast(x, dtype, saturate=saturate, **how)
    assert_same(got, wanted)
    if not saturate:  # what overflows keeps its sign, also where it becomes NaN
        assert got[~np.isnan(x)].tobytes() == wanted[~np.isnan(x)].tobytes()


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
@pytest.mark.parametrize(("arch", "widening", "narrowing"), [("gfx1151", 4, 12), ("gfx1201", 2, 7)])
def test_e4m3_takes_few_instructions_an_element(arch, codegen, widening, narrowing):
    def each(source, to):
        config, device = "lanes=256 rows=1 chunks=4", f"emu:{arch}"
        plan = ops.explain(ops.cast, np.empty(1 << 20, source), to, config=config, device=device)
        code = rocke.compile_kernel(plan.kernel, arch=arch, codegen=codegen).hsaco
        return rocke.analyze_hsaco(code).isa.valu / 32

    addressing = each(np.int32, np.uint32)
    assert each(FORMATS[0], F32) - addressing <= widening
    assert each(F32, FORMATS[0]) - addressing <= narrowing
