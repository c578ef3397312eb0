"""tools/check_aiter.py, on kernels of our own."""

import contextlib
import io
from dataclasses import replace

import numpy as np
import pytest

import check_aiter
from aiter_kernels import checking
from aiter_kernels.arrays import shuffle_scales, shuffle_weights
from aiter_kernels.launch import in_struct
from helpers import aiter_checkout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aiter")
    aiter_checkout.write(folder)
    return folder


def run(*words, suite=aiter_checkout.SUITE):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = check_aiter.main(["-j1", *map(str, words)], [suite])
    return status, printed.getvalue()


@pytest.fixture(scope="module")
def report(checkout):
    status, printed = run(checkout)
    assert status == 1
    return printed


def test_the_table_counts_each_code_object_once(report):
    assert "| Scale | gfx942 | 12 | 11 | 6 | 1 | 3 | 6 |" in report
    assert "| Other | gfx950 | 1 | 0 | 0 | 0 | 0 | 0 |" in report
    assert "| All |  | 13 | 11 | 6 | 1 | 3 | 6 |" in report


def test_a_code_object_that_does_not_load_is_counted_and_named(report):
    assert "gfx942: 12 of 12 code objects load and decode." in report
    assert "gfx950: 0 of 1 code objects load and decode." in report
    assert "gfx950/damaged.co: cannot read these 100 bytes" in report


def test_a_true_finding_is_given_once_with_its_count_of_kernels(report):
    assert f"- Scale, `out-of-bounds` in 3 kernels: {aiter_checkout.READS_AHEAD}" in report
    assert report.count(aiter_checkout.READS_AHEAD) == 1


@pytest.mark.parametrize(
    "name, why",
    [
        ("wrong", "its error is"),
        ("listed_and_wrong", "its error is"),
        ("unlisted", "out-of-bounds in kernel"),
        ("listed_another", "out-of-bounds in kernel"),
        ("spoiled_but_right", "it is listed as spoiled by a finding, but matches."),
        ("absent", "it lists out-of-bounds, which the sanitizer did not find."),
    ],
)
def test_a_failure_gives_its_cause(report, name, why):
    assert f"Scale: gfx942/scale/{name}.co, by 3.0: {why}" in report.partition("Failures:")[2]


@pytest.mark.parametrize(
    "name, failure",
    [("listed_and_wrong", None), ("listed", "it is listed as spoiled by a finding, but matches.")],
)
def test_a_spoiled_case_must_not_match(checkout, name, failure):
    case = next(case for case in aiter_checkout.SUITE.cases(checkout) if case.file.stem == name)
    outcome = checking.run(lambda _: [replace(case, spoiled=True)], checkout, 0, True)
    assert outcome.failure == failure


def test_right_answers_pass_with_shipped_hazards_and_listed_findings(checkout):
    status, printed = run(checkout, "--verbose", "--only", "/(right|hazard|listed).co, by 3")
    assert status == 0
    assert "gfx942: 3 of 3 code objects load and decode." in printed
    assert "| Scale | gfx942 | 12 | 3 | 3 | 1 | 1 | 0 |" in printed
    assert printed.count("by 3.0: 0.00 of the bound") == 3 and "by 0.5" not in printed


def test_the_second_table_has_the_cross_validated_times_and_fails_past_the_limits(report):
    assert "Modelled in 5 folds" in report
    assert "| gfx942, 304 units | all | 5 |" in report
    assert "| gfx942, 304 units | under 20 µs | 2 |" in report
    assert "304 units, all: the median error is over 7%." in report.partition("Failures:")[2]


def test_a_few_runs_are_timed_with_the_shipped_constants_and_not_judged(checkout):
    status, printed = run(checkout, "--verbose", "--table", "times", "--only", "grid 2")
    assert status == 0 and "with the shipped constants" in printed
    assert "grid 2: 10.0 us measured" in printed and "Match NumPy" not in printed


def test_a_case_that_ends_its_worker_fails_alone(checkout):
    status, printed = run(
        checkout, "--verbose", "--only", "right", suite=aiter_checkout.FATAL_SUITE
    )
    assert status == 1
    assert "right.co, fatal: its worker process ended: status 3." in printed
    assert "right.co, by 3.0: 0.00 of the bound" in printed


@pytest.mark.parametrize(
    "words, message",
    [
        (["--only", "("], "--only takes a regular expression"),
        (["--only", "nothing"], "no case, timed run or code object"),
        (["--table", "times", "--no-sanitize"], "has no effect"),
        (["--workers", "0"], "--workers takes 1 or more"),
    ],
)
def test_a_bad_option_is_refused(checkout, capsys, words, message):
    with pytest.raises(SystemExit) as stop:
        run(checkout, *words)
    assert stop.value.code and message in f"{stop.value.code} {capsys.readouterr().err}"


def test_a_folder_that_is_no_checkout_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path)
    assert "is no checkout of ROCm/aiter: it has no hsa/gfx942" in capsys.readouterr().err


@pytest.mark.parametrize(
    "runs, message",
    [
        (lambda _: [], "has no measured time of Scale"),
        (lambda at: (at / "x.csv").read_text(), "is missing"),
    ],
)
def test_a_checkout_that_lacks_a_table_is_refused(checkout, runs, message):
    with pytest.raises(SystemExit, match=message):
        run(checkout, "--table", "times", suite=replace(aiter_checkout.SUITE, measured_runs=runs))


def test_a_struct_aligns_each_argument_to_its_size():
    assert list(in_struct(1, None, np.int16(2), 3.0, np.zeros(1))) == [0, 8, 16, 20, 24]


def test_shuffled_weights_give_consecutive_lanes_the_runs_of_consecutive_rows():
    weights = np.arange(32 * 24, dtype=np.int16).reshape(32, 24)
    runs = shuffle_weights(weights).reshape(-1, 8)
    for lane, (row, column) in {1: (1, 0), 16: (0, 8), 48: (16, 0)}.items():
        np.testing.assert_array_equal(runs[lane], weights[row, column : column + 8])


def test_shuffled_scales_give_a_lane_two_rows_at_two_steps():
    scales = np.arange(30 * 8, dtype=np.uint8).reshape(30, 8)
    lanes = shuffle_scales(scales).reshape(-1, 4)
    np.testing.assert_array_equal(lanes[16 + 2], scales[[2, 18, 2, 18], [1, 1, 5, 5]])
