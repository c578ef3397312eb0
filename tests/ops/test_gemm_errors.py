"""What gemm refuses, and what it says."""

import re

import numpy as np
import pytest

from helpers.arrays import BF16, F16
from helpers.products import E4M3
from rocke.ops import explain, gemm, grouped_gemm

A = np.ones((8, 8), F16)
READ_ONLY = np.ones((8, 8), F16)
READ_ONLY.flags.writeable = False
STACK = np.ones((2, 8, 8), F16)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"b": A[:5]}, ValueError, r"\(8, 8\) and b has shape \(5, 8\).*columns"),
        ({"b": A[0]}, ValueError, "at least two axes"),
        ({"a": STACK, "b": np.ones((3, 8, 8), F16)}, ValueError, "do not broadcast"),
        ({"b": A.astype(BF16)}, TypeError, "float16 and bfloat16"),
        ({"b": A.astype(np.complex64)}, TypeError, "cannot use b"),
        ({"b": [[1.0]]}, TypeError, "cannot use b"),
        ({"b": None}, TypeError, "b must be an array"),
        ({"out": np.ones((8, 9), F16)}, ValueError, r"out has shape \(8, 9\)"),
        ({"out": READ_ONLY}, ValueError, "out is read-only"),
        ({"out": A.T}, ValueError, "out shares memory with a"),
        ({"out": STACK[0], "bias": STACK[0, 0]}, ValueError, "out shares memory with bias"),
        ({"out": A.copy(), "out_dtype": "bf16"}, TypeError, "out holds float16"),
        ({"out_dtype": np.int16}, TypeError, "the result must be"),
        ({"bias": A[0, :3]}, ValueError, r"bias has shape \(3,\)"),
        ({"bias": STACK}, ValueError, "does not broadcast"),
        ({"beta": 1}, ValueError, "needs out="),
        ({"alpha": "2"}, TypeError, "alpha must be a real number"),
        ({"alpha": 1e300}, ValueError, "does not fit in a float32"),
        ({"activation": "tanh"}, ValueError, "relu, gelu"),
        ({"activation": abs}, TypeError, "activation must be a string"),
        ({"device": "emu:gfx9420"}, ValueError, "gfx9420"),
        ({"config": "tyle=1"}, ValueError, "tyle"),
        ({"config": "tile=64x64"}, ValueError, "tile"),
        ({"config": "tile=0x64x64"}, ValueError, "from 1 to 512"),
        ({"config": "tile=64x-2147483648x64 store=tma"}, ValueError, "from 1 to 512"),
        ({"config": "tile=72x64x64"}, ValueError, "multiples of 32"),
        ({"config": "atom=16x16x32"}, ValueError, "no 16x16x32 atom.*16x16x16"),
        ({"config": "tile=256x256x64 waves=2x4"}, ValueError, "131072 bytes of LDS.*65536"),
        ({"config": "tile=512x512x16 waves=1x1"}, ValueError, "sums in 512 registers"),
        ({"config": "tile=256x256x16 waves=8x8"}, ValueError, "at most 1024"),
        ({"config": "schedule=specialized copy=tma"}, ValueError, "gfx942 has no TMA"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        gemm(**{"a": A, "b": A, "device": "emu:gfx942", **arguments})


def test_an_extent_past_the_limit_is_refused():
    long = np.broadcast_to(F16.type(1), (1, 2**31))
    with pytest.raises(ValueError, match="each may be at most"):
        gemm(long, long.T, device="emu:gfx942")


def test_the_explanation_ranks_every_candidate():
    big = np.empty((8192, 8192), F16)
    choice = explain(gemm, big, big.T, arch="MI300X")
    assert choice.config.startswith("tile=256x256x64")
    assert "1.00x  tile=256x256x64" in choice.explanation
    odd = explain(gemm, big[:, 1:], big.T[1:], arch="gfx942")
    assert "16-byte pieces" in odd.explanation
    assert odd.config.endswith("repack=yes")


def test_any_configuration_is_built_or_refused():
    random = np.random.default_rng(0)
    choices = {
        "tile": ["64x64x32", "96x48x16", "16x16x16", "128x64x64", "32x512x8", "192x128x48"],
        "waves": ["1x1", "2x2", "3x1", "1x4", "2x1"],
        "atom": ["16x16x16", "32x32x8", "16x16x32", "16x8x16", "64x64x16"],
        "schedule": ["single", "double", "pingpong", "specialized", "specialized alternate=yes"],
        "stages": [1, 2, 3],
        "copy": ["registers", "direct", "elements", "tma", "async"],
        "store": ["direct", "shuffle", "tma", "elements"],
        "pad": [0, 0, 8],
        "cluster": [1, 1, 1, 2],
    }
    built = 0
    for _ in range(6000):
        config = " ".join(f"{key}={random.choice(values)}" for key, values in choices.items())
        arch = random.choice(["gfx942", "gfx950", "gfx1151", "gfx1201", "sm_90a"])
        try:
            explain(gemm, A.T if random.random() < 0.5 else A, A, config=config, arch=str(arch))
            built += 1
        except ValueError as error:
            at_odds = re.search("single stages=[23]|double stages=1", config)
            assert str(error).startswith("gemm: the schedule" if at_odds else "gemm spec"), config
    assert built > 50


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


PACKED = {"a": ones(8, 256, dtype=F16), "b": ones(128, 24, dtype=np.uint8), "b_format": "uint4"}


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"scale_a": ones(8)}, ValueError, r"scale_a has shape \(8,\).*\[M, 1\]"),
        ({"scale_a": ones(3, 1)}, ValueError, "no one size for the blocks of a 8x256"),
        ({"scale_b": ones(3, 24)}, ValueError, r"scale_b has shape \(3, 24\)"),
        ({"scale_b": ones(32, 24)}, ValueError, "8 elements along K.*multiple of 16"),
        ({"scale_b": ones(2, 24), "block_b": (64, 1)}, ValueError, "that many blocks"),
        ({"scale_b": ones(2, 2, 24)}, ValueError, "leading axes must broadcast"),
        ({"scale_b": ones(8, 24, dtype=np.uint8)}, TypeError, "float8_e8m0fnu"),
        ({"block_a": (1, 128)}, ValueError, "there is none"),
        ({"zero_b": ones(2, 24, dtype=np.uint8)}, TypeError, "4-bit integers"),
        ({"b": ones(256, 24)}, TypeError, "neither is float32"),
        ({"tf32": True}, TypeError, "a way to multiply float32"),
        ({"out_dtype": np.int32}, TypeError, "exact sum of int8"),
        ({"split_k": 0}, ValueError, "split_k"),
        ({"split_k": 4, "config": "split_k=2"}, ValueError, "split_k is 4, but 2 in config="),
        ({"split_k": 4, "config": "split_k=1"}, ValueError, "split_k is 4, but 1 in config="),
        ({"b": ones(256, 23, dtype=E4M3), "activation": "swiglu"}, ValueError, "there are 23"),
        ({"residual": ones(8, 23)}, ValueError, "residual has shape"),
        ({"operands": [ones(8, 24)]}, ValueError, "arguments of an epilogue"),
        ({"epilogue": abs}, TypeError, "kernel-language function"),
        (PACKED | {"b_format": None}, TypeError, "give b_format"),
        (PACKED | {"b": ones(256, 24, dtype=np.uint8)}, ValueError, "half as long"),
        (PACKED | {"zero_b": ones(2, 24)}, TypeError, "integers of 4 or 8 bits"),
        (PACKED | {"scale_b": ones(11, 24), "block_b": (24, 1)}, ValueError, "multiple of 16"),
    ],
)
def test_scales_and_formats_that_do_not_fit_are_named(arguments, kind, message):
    fp8 = {"a": ones(8, 256, dtype=E4M3), "b": ones(256, 24, dtype=E4M3), "device": "emu:gfx942"}
    with pytest.raises(kind, match=message):
        gemm(**fp8 | arguments)


def test_split_k_completes_a_config_that_has_none():
    def plan(config, **keywords):
        a, b = np.zeros((16, 1024), np.float16), np.zeros((1024, 128), np.float16)
        return explain(gemm, a, b, config=config, arch="gfx950", **keywords)

    whole = plan("tile=64x64x32 split_k=4").workspace_bytes
    assert plan("tile=64x64x32", split_k=4).workspace_bytes == whole
    assert plan("tile=64x64x32 split_k=4", split_k=4).workspace_bytes == whole
    assert plan("tile=64x64x32").workspace_bytes < whole


def test_an_int8_sum_that_could_overflow_is_refused():
    long = np.broadcast_to(np.int8(1), (1, 2**17))
    with pytest.raises(ValueError, match="at most 131071 int8 products"):
        gemm(long, long.T, device="emu:gfx942")


def test_group_sizes_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match=r"group_sizes has shape \(3,\)"):
        grouped_gemm(A, STACK, np.int32([1, 2, 3]), device="emu:gfx942")
    with pytest.raises(TypeError, match="must hold int32"):
        grouped_gemm(A, STACK, np.int64([1, 2]), device="emu:gfx942")
