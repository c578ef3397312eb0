"""The functions of rocke.ops, which are found in its modules and pass their locals to an op."""

import ast
import inspect
import pickle
from pathlib import Path

import pytest

from rocke import _native, ops
from rocke._lazy import modules_of

# The op reduce is reached through sum, mean, max and min, and append_attention through
# paged_attention.
NAMES = [name for name in _native.operation_names() if name not in ("reduce", "append_attention")]


@pytest.mark.parametrize("name", NAMES)
def test_each_op_has_a_function_that_takes_only_what_the_op_does(name):
    function = getattr(ops, name)
    # An elementwise function that quantises its result runs as smooth_quant.
    widest = {"elementwise": "smooth_quant", "paged_attention": "append_attention"}
    op = _native.operation(widest.get(name, name))
    known = {port.name for port in op.ports} | dict(op.options).keys()
    assert inspect.signature(function).parameters.keys() - known <= {"how", "dtype"}
    assert function.__doc__ and pickle.loads(pickle.dumps(function)) is function


def test_editors_see_every_module():
    nodes = ast.walk(ast.parse(Path(ops.__file__).read_text()))
    starred = {n.module for n in nodes if isinstance(n, ast.ImportFrom) and n.names[0].name == "*"}
    assert starred == {f"rocke.ops.{name}" for name in modules_of("rocke.ops") if name != "_common"}
