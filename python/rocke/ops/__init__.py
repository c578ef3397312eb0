"""Ops on arrays: NumPy's (with ml_dtypes), PyTorch's, or anything with DLPack.

They take any strides and offset, and return the same kind of array. Arrays on a GPU run there, on
their framework's current stream. Host arrays go to `device=`.
"""

from typing import TYPE_CHECKING

from rocke import _dynamo, _invoke, _lazy
from rocke._native import gemm_configs as gemm_configs
from rocke.ops import _common

if TYPE_CHECKING:  # what the loop below finds, for editors
    from rocke.ops._attention import *  # noqa: F403
    from rocke.ops._causal_conv import *  # noqa: F403
    from rocke.ops._conv import *  # noqa: F403
    from rocke.ops._delta import *  # noqa: F403
    from rocke.ops._elementwise import *  # noqa: F403
    from rocke.ops._embedding import *  # noqa: F403
    from rocke.ops._gemm import *  # noqa: F403
    from rocke.ops._loss import *  # noqa: F403
    from rocke.ops._moe import *  # noqa: F403
    from rocke.ops._moe_backward import *  # noqa: F403
    from rocke.ops._routing import *  # noqa: F403
    from rocke.ops._rows import *  # noqa: F403
    from rocke.ops._sampling import *  # noqa: F403

for _module in set(_lazy.modules_of(__name__).values()) - {_common}:
    for _name, _function in _lazy.functions_of(_module).items():
        globals()[_name] = _common.traceable(_function)
        globals()[_name].__module__ = __name__  # where pickle finds it

explain = _dynamo.hidden_from_dynamo(_invoke.explain)
explain.__module__ = __name__
