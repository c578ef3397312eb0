"""The catalogue: what it finds by itself, and the fields that it makes from an op's options."""

import subprocess
import sys

import numpy as np
import pytest

import rocke
from rocke import _native, catalogue
from rocke._lazy import functions_of
from rocke.catalogue import problem

NEW_FAMILY = """
from rocke.catalogue._accuracy import mismatch
from rocke.catalogue.elementwise import Matrix

def flipped(x):
    return x.T

class Flip(Matrix):
    "Found by its folder."
    op = "permute"

    def error(self, arrays):
        return mismatch(arrays["out"], flipped(arrays["x"]))

def selftest_problems(device):
    yield Flip(3, 5)
"""
USES_IT = """
import sys, rocke.catalogue, rocke.cli
rocke.catalogue.__path__.append(sys.argv[1])
assert type(rocke.tuning.problem("permute", axes=(1, 0))).__name__ == "Flip"
assert rocke.reference.flipped.__module__ == "rocke.catalogue.zigzag"
words = ["selftest", "--only", "zigzag", "--device", "emu:gfx942", "-o", sys.argv[1] + "/report"]
sys.exit(rocke.cli.main(words))
"""


def test_every_op_has_problems():
    assert set(catalogue.kinds()) == set(_native.operation_names())


def test_a_new_module_needs_no_entry_in_any_list(tmp_path):
    (tmp_path / "zigzag.py").write_text(NEW_FAMILY)
    done = subprocess.run([sys.executable, "-c", USES_IT, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0 and "1 of 1 passed" in done.stdout, done.stderr


def test_no_reference_hides_another():
    for module in catalogue.families().values():
        for name, function in functions_of(module).items():
            assert name == "selftest_problems" or getattr(rocke.reference, name) is function


@pytest.mark.parametrize(
    ("op", "sizes", "option"),
    [
        ("gemm", {"m": 8, "n": 8, "k": 8}, {"alpha": 0.25}),
        ("contract", {"a_shape": "1x8x2x8", "b_shape": (1, 8, 2, 8)}, {"alpha": "2"}),
        ("rms_norm", {"m": 2, "n": 64}, {"eps": 0.5}),
        ("softmax", {"m": 2, "n": 64}, {"log": True}),
        ("reduce", {"m": 2, "n": 64}, {"keepdims": True}),
        ("permute", {"m": 2, "n": 64}, {"axes": "0x1"}),
        ("attention", {"heads": 1, "seqlen": 20, "head_dim": 32}, {"scale": 1}),
        ("avg_pool", {"size": 4, "channels": 8}, {"count_include_pad": False}),
        ("max_pool", {"size": 4, "channels": 8, "stride": 2}, {"ceil_mode": True}),
        ("gated_delta_step", {"keys": 16, "values": 16}, {"scale": 2.0}),
    ],
)
def test_an_option_of_the_op_reaches_both_it_and_the_reference(op, sizes, option):
    result = problem(op, **sizes, **option).check(rocke.device("emu:gfx942"))
    assert result.passed
    try:
        assert problem(op, **sizes).error(result.arrays) > 1
    except ValueError as error:
        assert "the result has shape" in str(error)


def test_a_value_and_its_text_give_the_same_problem():
    given = problem("gemm", m=np.float64(8), dtype=np.float16, out_dtype=np.float32, split_k=2)
    assert given == problem("gemm", m="8", dtype="HALF", out_dtype="torch.float32", split_k="2")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"m": True}, "m: 'True' is not a whole number"),
        ({"m": 1.5}, "m: '1.5' is not a whole number"),
        ({"tf32": "no"}, "tf32 is true or false"),
        ({"alpha": "inf"}, "alpha: 'inf' is not a finite number"),
        ({"epilogue": "x"}, "gemm has no epilogue"),
    ],
)
def test_a_bad_value_is_refused_by_its_name(fields, cause):
    with pytest.raises(ValueError, match=cause):
        problem("gemm", **fields)
