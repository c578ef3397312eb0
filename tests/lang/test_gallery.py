"""The gallery's kernels are right on every target, plain, and no longer than their Triton twins."""

import ast
import inspect
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import rocke

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "examples" / "gallery"
sys.path.append(str(FOLDER))

from support import NAMES, Draw, Example  # noqa: E402

ARCHES = ("gfx942", "gfx950", "gfx1151", "gfx1201", "sm_90a")
each_example = pytest.mark.parametrize("name", NAMES)


def configs_in(path):
    """A file's CONFIGS, without importing Triton."""
    (value,) = (
        node.value
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.Assign) and node.targets[0].id == "CONFIGS"
    )
    return eval(ast.unparse(value), vars(sys.modules["support"]))


@each_example
def test_the_result_is_right(name, device):
    """The devices of a family take different configurations, and a GPU takes them all."""
    example, opened = Example.named(name), rocke.device(device)
    configs = example.configs.of(opened.arch)
    turn = ARCHES.index(opened.arch) if opened.arch in ARCHES else 0
    for config in [configs[turn % 2]] if opened.emulated else configs:
        draw = Draw(opened.arch, seed=turn)
        arguments = example.problem(draw)
        example.run(arguments | config, device)
        assert example.wrong_outputs(arguments) == {}, config

    for output in draw.output_names(arguments):
        spoilt = arguments[output].copy()
        spoilt.flat[-1] = 1 + 2 * np.abs(spoilt.astype(float)).max() if spoilt.itemsize > 1 else 3
        assert output in example.wrong_outputs(arguments | {output: spoilt})


@each_example
def test_it_compiles_for_hopper(name):
    example = Example.named(name)
    arguments = example.problem(Draw("sm_90a")) | example.configs.of("sm_90a")[0]
    for kernel in example.build(arguments, "sm_90a"):
        assert b".target sm_90a" in rocke.compile_kernel(kernel).hsaco


@pytest.mark.parametrize("name", ["gemm", "softmax"])
def test_a_file_checks_itself_with_no_configuration_given(name, monkeypatch, capsys):
    monkeypatch.setenv("ROCKE_DEVICE", "emu:gfx1201")
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out == f"{name} is right\n"


@each_example
def test_both_sides_have_four_configurations_on_each_target(name):
    for path in (FOLDER / f"{name}.py", FOLDER / "triton_twins" / f"{name}.py"):
        for arch in ARCHES:
            assert len({tuple(each.items()) for each in configs_in(path).of(arch)}) == 4


@each_example
def test_the_kernel_leaves_the_schedule_to_the_compiler(name):
    nodes = ast.walk(ast.parse((FOLDER / f"{name}.py").read_text()))
    words = {getattr(node, "attr", None) or getattr(node, "arg", None) for node in nodes}
    assert not words & {"pipeline", "window", "target", "layout", "relayout", "op", "sync"}


def functions_in(*paths):
    trees = (ast.parse(path.read_text()) for path in paths)
    return {f.name: f for tree in trees for f in tree.body if isinstance(f, ast.FunctionDef)}


def body_lines(statements, tma):
    """Lines of code, as formatted. Of `if TMA`, only the side that is taken counts."""
    count = 0
    for node in statements:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TMA":
            count += body_lines(node.body if tma else node.orelse, tma)
        elif isinstance(node, (ast.If, ast.For, ast.While)):
            count += 1 + bool(node.orelse) + body_lines(node.body + node.orelse, tma)
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            count += node.end_lineno - node.lineno + 1
    return count


def length(kernels, functions, tma=False):
    """The lines in the bodies of these kernels, and of the functions that they use."""
    used = list(kernels)
    for name in used:
        named = {node.id for node in ast.walk(functions[name]) if isinstance(node, ast.Name)}
        used += sorted(named & functions.keys() - set(used))
    return sum(body_lines(functions[name].body, tma) for name in used)


@each_example
def test_the_kernel_is_no_longer_than_its_twin(name):
    """The twin counts in the shorter of its two forms, and without the host code for its grid."""
    kernels = [inspect.unwrap(kernel).__name__ for kernel in Example.named(name).kernels]
    twins = FOLDER / "triton_twins"
    theirs = functions_in(twins / "common.py", twins / f"{name}.py")
    shorter = min(length(kernels, theirs, tma) for tma in (False, True))
    assert length(kernels, functions_in(FOLDER / f"{name}.py")) <= shorter


def test_the_page_for_tritons_users_lists_every_example():
    page = (ROOT / "docs" / "from-triton.md").read_text()
    assert [name for name in NAMES if f"examples/gallery/{name}.py" not in page] == []
