"""Any problem that an op accepts gets a kernel on every target.

ROCKE_TEST_PROBLEMS sets how many are drawn; 10000 takes about a minute.
"""

import os
from dataclasses import fields, replace

import numpy as np
import pytest

import rocke
from helpers.devices import chosen_devices
from rocke import _native, catalogue
from rocke.catalogue._problem import Data

COUNT = int(os.environ.get("ROCKE_TEST_PROBLEMS", 300))
KINDS = list(catalogue.kinds().values())
TYPES = [
    "f16",
    "bf16",
    "f32",
    "f64",
    "i8",
    "i32",
    "fp8e4m3",
    "bf8e5m2",
    "fp8e4m3fnuz",
    "bf8e5m2fnuz",
]


def accepts(parse, text):
    try:
        return parse(text) is not None
    except ValueError:
        return False


def draw_field(random, field, most):
    if choices := field.metadata.get("choices"):
        return choices[random.integers(len(choices))]
    if isinstance(field.default, bool):
        return not field.default
    parse = field.metadata.get("type")
    if isinstance(field.default, int) or (not field.default and parse and accepts(parse, "3")):
        size = int(max(field.default or 16, 1) * 2 ** random.uniform(-5, most))
        return [size + 1, 1 << size.bit_length(), -size // 8 * -8][random.integers(3)]
    if isinstance(field.default, float):
        return float(random.uniform(0.5, 30))
    types = [name for name in TYPES if parse and accepts(parse, name)]
    return types[random.integers(len(types))] if types else field.default


def valid_problems(kind, seed, most):
    """Whether a problem is valid is for the op's own check, which knows no target."""
    random = np.random.default_rng([seed, KINDS.index(kind)])
    drawn = [field for field in fields(kind) if field.name != "config"]
    for _ in range(100 * COUNT):
        changes = {f.name: draw_field(random, f, most) for f in drawn if random.random() < 0.5}
        problem = replace(kind(), **changes)
        try:
            forms = [(name, t.shape, t.dtype) for name, t in problem.inputs(Data(None)).items()]
            _native.operation(kind.op).check(forms, problem.options())
            yield problem
        except (ValueError, TypeError):
            continue
    raise AssertionError(f"too few {kind.op} problems are valid")


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.op)
def test_each_gets_a_spec_that_builds_on_every_target(kind):
    built, refused = set(), []
    for _, problem in zip(range(-(-COUNT // len(KINDS))), valid_problems(kind, 0, 4)):
        for arch in ("gfx942", "gfx950", "gfx1151", "gfx1201", "sm_90a"):
            try:
                for spec in problem.plan(arch).specs:
                    if (arch, spec) not in built:
                        built.add((arch, spec))
                        _native.build_family(*spec, arch)
            except (ValueError, TypeError) as error:
                refused.append(f"{arch}: {problem}: {error}")
    assert not refused, "\n".join(refused[:8])
    assert built


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.op)
def test_a_sample_runs_and_matches(kind, request):
    devices = chosen_devices(request.config)
    for i, problem in zip(range(max(1, COUNT // 1000)), valid_problems(kind, 1, 0.5)):
        device = rocke.device(devices[(i + KINDS.index(kind)) % len(devices)])
        assert problem.check(device).passed, f"{problem} on {device}"
