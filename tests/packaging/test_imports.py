"""How the package's modules depend on each other, counting imports inside functions."""

import ast
import graphlib
from pathlib import Path

import pytest

import rocke

LOADERS = ("load", "_load", "import_module", "importlib.import_module")


def imports(node):
    """The names that a piece of code imports when it runs."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Call) and ast.unparse(node.func) in LOADERS:
        yield from (str(each.value) for each in node.args if isinstance(each, ast.Constant))
    only_typing = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if only_typing else ast.iter_child_nodes(node):
        yield from imports(child)


def dependencies(package):
    """For each module, those of the package that it imports."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {}
    for module, path in paths.items():
        names = imports(ast.parse(path.read_text()))
        homes = {name if name in paths else name.rpartition(".")[0] for name in names}
        graph[module] = homes & paths.keys()
    return graph


def users_of_the_cli(graph):
    def is_cli(name):
        return name.split(".")[:2] == ["rocke", "cli"]

    return {name for name, used in graph.items() if not is_cli(name) and any(map(is_cli, used))}


GRAPH = dependencies(Path(rocke.__file__).parent)


def test_only_the_entry_point_imports_the_cli():
    assert users_of_the_cli(GRAPH) == {"rocke.__main__"}


def test_there_is_no_cycle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(GRAPH)


@pytest.mark.parametrize(
    "line", ["import rocke.cli.run", "from rocke.cli import run", "load('rocke.cli.run')"]
)
def test_an_import_inside_a_function_is_found(tmp_path, line):
    (tmp_path / "rocke/cli").mkdir(parents=True)
    (tmp_path / "rocke/cli/run.py").write_text("from rocke.tuning import tune")
    (tmp_path / "rocke/tuning.py").write_text(f"def tune():\n    {line}")
    graph = dependencies(tmp_path / "rocke")
    assert users_of_the_cli(graph) == {"rocke.tuning"}
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()
