"""Ops beyond GEMM and attention through the C ABI: by name, from a recipe and from a bundle."""

import numpy as np
import pytest

import c_abi
from helpers.serving import options_of, tensors
from rocke import recipes
from rocke.catalogue import causal_conv, conv, delta, gemm, moe

IMAGE = {"size": 5, "channels": 8, "stride": 2, "dtype": "f16"}
HEADS = {"keys": 16, "values": 16, "dtype": "f16"}
PROBLEMS = [
    gemm.Contract("akbl,lck->cab", (2, 4, 3, 4), (4, 5, 4)),
    gemm.Tf32Probe(side=32, preparation="rne"),
    conv.Conv2d(**IMAGE, filters=16, bias=True, activation="relu"),
    conv.DataGrad(**IMAGE, filters=16),
    conv.WeightGrad(**IMAGE, filters=16),
    conv.MaxPool(**IMAGE),
    moe.TopkSoftmax(),
    moe.MoeSort(),
    moe.FusedMoe(3, 2, hidden=32, inner=16, dtype="f16"),
    delta.DeltaRule(**HEADS, seqlen=20),
    delta.DeltaStep(**HEADS),
    causal_conv.CausalConv(2, 9, 16, dtype="f16"),
]


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.op)
def test_each_way_to_an_op_gives_its_result(problem, tmp_path):
    c, plan = c_abi.engine(), problem.plan("gfx942")
    options = options_of(plan.call)
    recipes.Recipe.of(plan).save(tmp_path / "recipe")
    recipes.Bundle.create(tmp_path / "bundle", {}, calls=[plan.call], arches=["gfx942"])
    with (
        c.owning("device", c.device_open("emu:gfx942")) as device,
        c.owning("recipe", c.recipe_read_file(str(tmp_path / "recipe"))) as recipe,
        c.owning("bundle", c.bundle_open_file(str(tmp_path / "bundle"))) as bundle,
    ):
        for found, text in (
            (c.op_find(problem.op), options),
            (c.op_from_recipe(recipe, None, 0), None),  # it holds the options
            (c.op_from_bundle(bundle, problem.op), options),
        ):
            arrays = problem.arrays(np.random.default_rng(0))
            with c.owning("op", found) as op:
                c.op_run(op, device, *tensors(**arrays), text, None)
            assert problem.error(arrays) <= 1
