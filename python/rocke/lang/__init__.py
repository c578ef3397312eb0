"""Write a kernel as a Python function. docs/language.md is the manual.

import rocke.lang as rk

@rk.kernel
def add(x: rk.Tensor1, y: rk.Tensor1, out: rk.Tensor1, BLOCK: rk.Const[int] = 1024) -> None:
    for at in rk.tiles(out.shape, BLOCK):
        out.store(at, x.load(at, BLOCK) + y.load(at, BLOCK))
"""

from rocke.lang._annotations import *  # noqa: F403
from rocke.lang._kernel import Kernel as Kernel
from rocke.lang._kernel import kernel as kernel
from rocke.lang._types import *  # noqa: F403
from rocke.lang._verbs import *  # noqa: F403
