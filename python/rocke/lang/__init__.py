"""Write a kernel as a Python function. docs/language.md is the manual.

import rocke.lang as rk

@rk.kernel
def add(x: rk.Tensor1, y: rk.Tensor1, out: rk.Tensor1, BLOCK: rk.Const[int] = 1024) -> None:
    for at in rk.tiles(out.shape, BLOCK):
        out.store(at, x.load(at, BLOCK) + y.load(at, BLOCK))
"""

import typing as _typing

from rocke.lang._annotations import *  # noqa: F403
from rocke.lang._kernel import Kernel as Kernel
from rocke.lang._kernel import kernel as kernel
from rocke.lang._other_names import advice_for as _advice_for
from rocke.lang._types import *  # noqa: F403
from rocke.lang._verbs import *  # noqa: F403

# A type checker would take every name for one that this gives.
if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.NoReturn:
        raise AttributeError(f"rocke.lang has no {name}.{_advice_for(name, globals())}")
