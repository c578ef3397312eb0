"""What gemm refuses, and what it says."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16
from rocke.ops import explain, gemm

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
    assert not odd.config.startswith("tile=256x256")


def test_any_configuration_is_built_or_refused():
    random = np.random.default_rng(0)
    choices = {
        "tile": ["64x64x32", "96x48x16", "16x16x16", "128x64x64", "32x512x8", "192x128x48"],
        "waves": ["1x1", "2x2", "3x1", "1x4", "2x1"],
        "atom": ["16x16x16", "32x32x8", "16x16x32", "16x8x16", "64x64x16"],
        "schedule": ["single stages=1", "double", "pingpong", "specialized copy=tma"],
        "copy": ["registers", "direct", "elements", "tma"],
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
            assert str(error).startswith("gemm spec"), config
    assert built > 50
