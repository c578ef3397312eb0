"""Attention through the commands, and through the C ABI from a bundle."""

import json

import numpy as np
import pytest

import c_abi
from helpers.arrays import F16, nans, normal
from helpers.attention import seeded
from helpers.serving import tensors
from rocke import cli, recipes, reference

SMALL = "--heads 2 --kv-heads 1 --seqlen 40 --head-dim 32 --device emu:gfx942 --json"


@pytest.mark.parametrize(
    "problem",
    [
        "attention --batch 3 --ragged --causal --alibi --sinks",
        "attention --seqlen-q 300 --sparsity 0.5 --bias",
        "attention_backward --batch 2 --ragged --window 9",
        "paged_attention --batch 2 --seqlen-q 3 --cache-dtype fp8e4m3 --bias",
        "append_kv --seqlen-q 3",
    ],
)
def test_the_run_command_checks_each_op(problem, capsys):
    assert cli.main(["run", *problem.split(), *SMALL.split()]) == 0
    assert 0 < json.loads(capsys.readouterr().out)["error"] <= 1


def test_a_bundle_serves_decode_through_the_c_abi(tmp_path):
    call = (
        "paged_attention q=f16[2,4,32] k_cache=f16[6,16,1,32] v_cache=f16[6,16,1,32] "
        "block_table=i32[2,3] cu_seqlens_q=i32[3] seqlens_k=i32[2]"
    )
    recipes.Bundle.create(tmp_path / "b", {}, calls=[call], arches=["gfx942"])
    file = (tmp_path / "b").read_bytes()
    random = seeded("bundle")
    given = {
        "q": normal(random, (2, 4, 32), F16),
        "k_cache": normal(random, (6, 16, 1, 32), F16),
        "v_cache": normal(random, (6, 16, 1, 32), F16),
        "block_table": np.int32([[4, 0, 2], [5, -1, -1]]),
        "cu_seqlens_q": np.int32([0, 1, 2]),
        "seqlens_k": np.int32([41, 7]),
    }
    out, c = nans((2, 4, 32), F16), c_abi.engine()
    with (
        c.owning("bundle", c.bundle_open_memory(file, len(file))) as bundle,
        c.owning("op", c.op_from_bundle(bundle, "paged_attention")) as op,
        c.owning("device", c.device_open("emu:gfx942")) as device,
    ):
        c.op_run(op, device, *tensors(**given, out=out), "window=[20,0]", None)
    assert reference.paged_attention_error(out, *given.values(), window=(20, 0)) <= 1
