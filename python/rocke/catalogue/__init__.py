"""What each op should give, and the problems that it is run, checked, timed and tuned on.

Each public module is a family of ops. Its public functions are references in float64, which
`rocke.reference` offers. It has a subclass of `Problem` for each op, and a function
`selftest_problems(device)`, whose problems between them meet every kernel variant and edge.
"""

from functools import cache
from types import ModuleType
from typing import Any

from rocke._lazy import modules_of
from rocke.catalogue._problem import Problem as Problem


@cache
def families() -> dict[str, ModuleType]:
    return {name: module for name, module in modules_of(__name__).items() if name[0] != "_"}


@cache
def kinds() -> dict[str, type[Problem]]:
    """The class of each op's problems."""
    found = (each for module in families().values() for each in vars(module).values())
    classes = (each for each in found if isinstance(each, type) and issubclass(each, Problem))
    return {kind.op: kind for kind in classes if "op" in vars(kind)}


def kind_of(op: str) -> type[Problem]:
    if op not in (known := kinds()):
        raise ValueError(f"there is no op {op!r}. The ops are {', '.join(known)}.")
    return known[op]


def problem(op: str, /, **fields: Any) -> Problem:
    """A problem by the flags of `rocke run OP`: problem("gemm", m=16, n=4096, dtype="bf16")."""
    kind = kind_of(op)
    return kind.from_fields(kind.read(fields))
