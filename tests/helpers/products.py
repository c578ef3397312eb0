"""Operands for the GEMM tests, and the check of a product against float64."""

import zlib

import ml_dtypes
import numpy as np
import pytest

import rocke
from helpers.arrays import strided
from helpers.devices import EMULATED
from rocke.reference import gemm_error, product_error

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E4M3FNUZ, E5M2FNUZ = ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz
E2M3, E3M2, E2M1 = ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn, ml_dtypes.float4_e2m1fn
E8M0, INT4, UINT4 = ml_dtypes.float8_e8m0fnu, ml_dtypes.int4, ml_dtypes.uint4

# The atom's side, the kernel's preparation, and what the host does first.
TF32_VARIANTS = [
    (side, preparation, host)
    for side in (16, 32)
    for preparation in ("raw", "carrier", "rne", "prepacked", "fp32")
    for host in (("rounded", "masked") if preparation == "prepacked" else (None,))
]


def one_in_turn(device, turn):
    """Keeps a case that no target treats in its own way to one emulated target, and any GPU."""
    if device in EMULATED and EMULATED.index(device) != turn % len(EMULATED):
        pytest.skip("another emulated target takes this case")


def seeded(*keys):
    return np.random.default_rng(zlib.crc32(repr(keys).encode()))


def native_fp8(device):
    return E4M3FNUZ if rocke.device(device).arch == "gfx942" else E4M3


def values(random, shape, dtype, by_columns=False):
    """Random numbers of any type, with NaN around them if it has one."""
    dtype = np.dtype(dtype)
    stored = (*shape[:-2], shape[-1], shape[-2]) if by_columns else shape
    if "int" in dtype.name:
        limits = ml_dtypes.iinfo(dtype)
        x = random.integers(limits.min, limits.max + 1, stored).astype(dtype)
    else:
        x = strided(random.standard_normal(stored).astype(dtype))
    return x.swapaxes(-1, -2) if by_columns else x


def scales(random, shape, dtype=np.float32):
    return strided(np.exp2(random.uniform(-2, 2, shape)).astype(dtype))


def check(a, b, device, *, out_dtype=np.float32, config=None, split_k=None, ir=None, **keywords):
    """Runs the product into an array of NaN. `ir` is the text of the function `epilogue`."""
    shape = rocke.reference.gemm(a, b, **keywords).shape
    integer = np.dtype(out_dtype).kind == "i"
    out = np.full(shape, 99, out_dtype) if integer else strided(np.full(shape, np.nan, out_dtype))
    given = keywords | {"epilogue": ir, "out": out, "config": config, "device": device}
    if "group_sizes" in keywords:
        rocke.ops.grouped_gemm(a, b, **given)
    else:
        rocke.ops.gemm(a, b, split_k=split_k, **given)
    allowed = product_error(rocke.device(device).arch, a, b)
    assert gemm_error(out, a, b, product_error=allowed, **keywords) <= 1, config
    return out


def candidates(a, b, device, **keywords):
    """The configurations that the dispatcher could run this product with, best first."""
    op = rocke.ops.grouped_gemm if "group_sizes" in keywords else rocke.ops.gemm
    plan = rocke.ops.explain(op, a, b, device=device, **keywords)
    return [each.config for each in plan.candidates if not each.obstacle]
