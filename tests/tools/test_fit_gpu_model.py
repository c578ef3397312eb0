"""The fit of the time model, on made-up times of kernels of our own."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

import fit_gpu_model
from aiter_kernels import published, timing
from aiter_kernels.case import MeasuredRun
from emulator.cycle.modelling import ADD, launcher, looped

SHIPPED = timing.shipped_constants()


@pytest.fixture(scope="module")
def runs():
    """Their times are those of a card that takes three times as long to start a kernel."""

    def survey(adds):
        launch = launcher(looped(ADD, adds))
        run = MeasuredRun("adds", "gfx942", 304, "", str(adds), 0, lambda _: launch())
        return timing.survey(run)

    surveyed = [survey(adds) for adds in range(10, 410, 40)]
    slower = SHIPPED | {"launch_seconds": 3 * SHIPPED["launch_seconds"]}
    times = timing.Model(surveyed).seconds(slower)
    return [replace(run, seconds=seconds) for run, seconds in zip(surveyed, times)]


def test_a_fit_finds_the_times_and_leaves_the_constants_that_they_do_not_touch(runs):
    found = timing.fit(runs, SHIPPED)
    measured = [run.seconds for run in runs]
    assert timing.Model(runs).seconds(found) == approx(measured, rel=1e-3)
    assert timing.Model(runs).seconds(SHIPPED) != approx(measured, rel=0.05)
    assert found["mi355x_flops_4"] == approx(SHIPPED["mi355x_flops_4"])


def test_a_groups_measurements_never_reach_its_own_prediction(runs):
    twins = [*runs, replace(runs[3], problem="another of its group")]
    moved = [replace(r, seconds=r.seconds * 1.2) if r.group == runs[3].group else r for r in twins]
    before, after = (timing.cross_validate(each, SHIPPED) for each in (twins, moved))
    assert list(after[[3, -1]]) == list(before[[3, -1]])
    assert after[4] > before[4]


@pytest.mark.parametrize(
    ("family", "seconds", "errors", "misses"),
    [
        ("GEMM", 1e-4, [0.06] * 10, []),
        ("GEMM", 1e-4, [-0.08] * 10, ["all: the median"]),
        ("GEMM", 1e-4, [0] * 8 + [0.3] * 2, ["90th percentile"]),
        ("GEMM", 1e-5, [0.13] * 10, ["all: the median", "under 20 µs"]),
        ("attention", 1e-4, [0.11] * 10, ["all: the median", "attention: the median"]),
    ],
)
def test_each_limit_on_the_errors_can_be_missed(family, seconds, errors, misses):
    runs = [timing.SurveyedRun(family, "card", "", "", seconds, ())] * len(errors)
    table = timing.errors_of(runs, seconds * (1 + np.array(errors)))
    found = [miss for row in table for miss in row.misses()]
    assert len(found) == len(misses) and all(part in whole for part, whole in zip(misses, found))


def test_the_shipped_constants_are_as_the_script_writes_them():
    assert fit_gpu_model.source_of(SHIPPED) == fit_gpu_model.SOURCE.read_text()


def test_a_rate_of_attention_becomes_a_time(tmp_path):
    table = tmp_path / "op_tests/cpp/mha/README.md"
    table.parent.mkdir(parents=True)
    table.write_text(
        f"{'| a ' * 13}|\n| 2 | 4 | 1 | 100 | 100 | 128 | 1 | 1 | 2 | 3 | 4 | 5 | 8 |\n"
    )
    causal_product = 2 * 4 * 100**2 * 128
    for which, products, rates in (("forward", 2, (1, 2)), ("backward, 32", 5, (5, 8))):
        found = [(arch, s) for arch, _, _, s in published.attention_times(tmp_path, which)]
        times = [approx(products * causal_product / rate / 1e12) for rate in rates]
        assert found == list(zip(("gfx942", "gfx950"), times))
