"""Wait states where paths join. ROCKE_TEST_JOINS sets how many random kernels run."""

import os

import numpy as np
import pytest

import rocke
from helpers import mir
from helpers.random_joins import Joins

CDNA = ["gfx90a", "gfx942", "gfx950"]
ARCHES = [*CDNA, "gfx1100", "gfx1151", "gfx1201"]
SEEDS = range(int(os.environ.get("ROCKE_TEST_JOINS", "50")))


@pytest.mark.parametrize("arch", ARCHES)
def test_every_path_has_its_wait_states(arch):
    for seed in SEEDS:
        joins = Joins(arch, seed)
        memory = joins.run(rocke.compile_kernel(joins.kernel, cache=False).hsaco)
        if arch != "gfx90a":
            direct = joins.run(rocke.compile_kernel(joins.kernel, codegen="direct").hsaco)
            assert np.array_equal(memory, direct), seed


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx1100"])
def test_every_path_of_comgrs_code_has_its_wait_states(comgr, arch):
    for seed in SEEDS:
        joins = Joins(arch, seed)
        joins.run(rocke.compile_kernel(joins.kernel, compiler="comgr", cache=False).hsaco)


def test_comgrs_code_waits_for_a_transcendental_result_on_the_shorter_path(comgr):
    joins = Joins("gfx1100", 175)
    joins.run(rocke.compile_kernel(joins.kernel, compiler="comgr", cache=False).hsaco)


@pytest.mark.parametrize("arch", CDNA)
@pytest.mark.parametrize(("seed", "producer"), [(19, "v_mfma"), (46, "v_readlane")])
def test_the_sample_has_kernels_whose_waits_llvm_leaves_short(arch, seed, producer):
    joins = Joins(arch, seed)
    artifact = rocke.compile_kernel(joins.kernel, cache=False)
    with pytest.raises(rocke.KernelFault, match=rf"after wave 0 at \w+: {producer}") as fault:
        joins.run(rocke.assemble(mir.unmended(artifact), arch))
    assert fault.value.kind == "hazard"
    joins.run(artifact.hsaco)
    joins.run(rocke.assemble(artifact.assembly, arch))


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942"])
def test_a_kernel_is_compiled_again_exactly_if_it_lacks_a_wait(arch):
    mended = []
    for seed in SEEDS:
        artifact = rocke.compile_kernel(Joins(arch, seed).kernel, cache=False)
        mended.append(mir.code_of(artifact.assembly) != mir.code_of(mir.unmended(artifact)))
        assert ("errata" in artifact.timings) == mended[-1], seed
    assert any(mended) and not all(mended)
