"""A plan or a bundle for two caches also serves one that holds both, as in MLA."""

import numpy as np

import c_abi
from helpers.arrays import F16, nans, normal
from helpers.serving import pointers, tensors
from rocke import recipes, reference

PROBLEM = (
    "q=f16[1,40,160] k_cache=f16[2,16,1,160] v_cache=f16[2,16,1,144]/[2560,160,160,1] "
    "block_table=i32[1,20] cu_seqlens_q=i32[2] seqlens_k=i32[1] out=f16[1,40,144]"
)


def test_a_problem_need_not_state_that_its_caches_are_one(tmp_path):
    c, random = c_abi.engine(), np.random.default_rng(0)
    cache = normal(random, (2, 16, 1, 160), F16)
    given = {
        "q": normal(random, (1, 40, 160), F16),
        "k_cache": cache,
        "v_cache": cache[..., :144],
        "block_table": np.int32([[1, 0] * 10]),
        "cu_seqlens_q": np.int32([0, 1]),
        "seqlens_k": np.int32([27]),
    }
    planned, direct = (nans((1, 40, 144), F16).copy() for _ in range(2))
    calls = [f"paged_attention {PROBLEM}"]
    recipes.Bundle.create(tmp_path / "bundle", {}, calls=calls, arches=["gfx942"])
    with (
        c.owning("device", c.device_open("emu:gfx942")) as device,
        c.owning("bundle", c.bundle_open_file(str(tmp_path / "bundle"))) as bundle,
        c.owning("op", c.op_from_bundle(bundle, "paged_attention")) as op,
        c.owning("op", c.op_find("paged_attention")) as found,
        c.owning("plan", c.plan_create(found, device, PROBLEM, None)) as plan,
    ):
        room = np.empty(c.plan_workspace_size(plan), np.uint8)
        c.plan_launch(plan, *pointers(**given, out=planned), room.ctypes.data, room.size, None)
        c.op_run(op, device, *tensors(**given, out=direct), None, None)
    for out in (planned, direct):
        assert reference.paged_attention_error(out, *given.values()) <= 1
