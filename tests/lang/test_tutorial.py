"""The tutorial's examples, each of which checks its own result."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, nans, normal, only_wrote_inside, scattered

FOLDER = Path(__file__).parents[2] / "examples" / "tutorial"


def example(number, name="example"):
    (path,) = FOLDER.glob(f"{number}_*.py")
    return runpy.run_path(str(path), run_name=name)


@pytest.mark.parametrize("number", [1, 2, 5, 6, 7])
def test_one_source_runs_on_every_target(number, device, monkeypatch, capsys):
    monkeypatch.setenv("ROCKE_DEVICE", device)
    example(number, "__main__")
    assert "right" in capsys.readouterr().out


def test_printing_shows_the_transposed_layout(capsys):
    example(3, "__main__")
    wrong, right = capsys.readouterr().out.split("The hundreds")
    assert re.search(r"\[\[ *0 +100 +200", wrong)
    assert re.search(r"\[\[ *0 +1 +2", right)


def test_each_step_of_the_gemm_keeps_the_matrix_unit_busier(capsys):
    example(4, "__main__")
    busy = [float(share) for share in re.findall(r"([\d.]+)% busy", capsys.readouterr().out)]
    *by_hand, staged = busy
    assert len(by_hand) == 5
    assert by_hand == sorted(by_hand)
    assert min(by_hand[-1], staged) > 95


def test_the_race_is_found_at_the_authors_lines(capsys):
    example(8, "__main__")
    source = (FOLDER / "8_finding_a_race.py").read_text().splitlines()
    lines = re.findall(r"8_finding_a_race\.py:(\d+)", capsys.readouterr().out)
    assert {source[int(line) - 1].split()[0] for line in lines} == {"staged[thread]", "out[thread]"}


@pytest.mark.parametrize("seed", range(2))
def test_the_gemm_takes_any_layout(device, seed):
    random = np.random.default_rng(seed)
    a, b = (
        scattered(random, normal(random, shape, BF16), True) for shape in [(136, 72), (72, 264)]
    )
    c = scattered(random, nans((136, 264), BF16), aligned=seed == 0)
    example(5)["gemm"](a, b, c, device=device)
    assert rocke.reference.gemm_error(c, a, b) <= 1
    assert only_wrote_inside(c)


@pytest.mark.parametrize(("number", "most"), [(5, 60), (7, 120)])
def test_the_examples_are_short(number, most):
    (path,) = FOLDER.glob(f"{number}_*.py")
    assert len(path.read_text().splitlines()) <= most
