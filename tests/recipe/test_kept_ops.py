"""The ops of a bundle that an earlier release made still run: the full library upgrades it."""

from functools import cache

import numpy as np
import pytest

import c_abi
from helpers.serving import KEPT, options_of, tensors, whole_numbers
from rocke.tuning import problem

ROWS = {"m": 5, "n": 96}
HEADS = {"heads": 2, "seqlen": 40, "head_dim": 32}
IMAGE = {"size": 5, "channels": 8}
FILTERS = IMAGE | {"filters": 16}
PROBLEMS = [
    problem("gemm", m=40, n=72, k=48, bias=True),
    problem("gemm", m=16, n=64, k=512, split_k=2),
    problem("grouped_gemm", m=40, n=64, k=64, groups=3),
    problem("attention", **HEADS, causal=True),
    problem("attention_backward", **HEADS),
    problem("paged_attention", **HEADS),
    problem("append_kv", **HEADS),
    *(problem(op, **FILTERS) for op in ("conv2d", "conv_data_grad", "conv_weight_grad")),
    problem("max_pool", **IMAGE),
    problem("topk_softmax"),
    problem("fused_moe", tokens=3, hidden=32, inner=16),
    problem("gated_delta_rule", keys=16, values=16, seqlen=20),
    problem("gated_delta_step", keys=16, values=16),
    *(problem(op, **ROWS) for op in ("rms_norm", "softmax", "reduce", "elementwise", "permute")),
    problem("rotary", tokens=4),
]
SCALED = [
    problem("gemm", m=16, n=128, k=256, dtype="fp8e4m3fnuz", scales="block"),
    problem("gemm", m=16, n=64, k=256, dtype="w4a16"),
    problem("fused_moe", tokens=3, hidden=32, inner=16, dtype="f16"),
]


@cache
def opened(path):
    return c_abi.engine().bundle_open_file(str(path))


@pytest.mark.parametrize("each", PROBLEMS + SCALED, ids=lambda each: each.op)
def test_a_library_op(each):
    c, options = c_abi.engine(), options_of(each.plan("gfx942").call)
    more = KEPT.with_name("v1_more") / "bundle_of_scaled_ops.cbor"
    path = more if each in SCALED else KEPT / "bundle_of_ops.cbor"
    op = c.op_from_bundle(opened(path), each.op)
    arrays = each.arrays(np.random.default_rng(0))
    c.op_run(op, c.device_open("emu:gfx942"), *tensors(**arrays), options, None)
    assert each.error(arrays) <= 1


def test_a_kernel_of_the_users():
    c = c_abi.engine()
    op = c.op_from_bundle(c.bundle_open_file(str(KEPT / "bundle.cbor")), "polynomial")
    fresh = c.op_from_recipe(c.recipe_read_file(str(KEPT / "program.cbor")), None, 0)
    x, (kept, rebuilt) = whole_numbers(304, dtype=np.float32), np.full((2, 304), np.nan, "f4")
    for each, out in ((op, kept), (fresh, rebuilt)):
        c.op_run(each, c.device_open("emu:gfx942"), *tensors(x=x, out=out), None, None)
    assert (kept == rebuilt).all()
