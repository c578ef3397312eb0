"""The annotations of a kernel's tensors, in the spellings that a type checker accepts.

x: Tensor                        any rank and type
x: Tensor2                       two axes; the same as Tensor[2]
x: Annotated[Tensor2, f16]       the same as Tensor[f16, 2]
x: Tensor2 | None = None         optional
"""

from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from rocke.lang import _types

__all__ = ["Tensor", "Tensor1", "Tensor2", "Tensor3", "Tensor4", "Tensor5"]

if TYPE_CHECKING:
    # Inside the kernel, a use must suit both sides of the union. A caller's array needs only one.
    Tensor: TypeAlias = _types.Tensor | Any
else:
    Tensor = _types.Tensor

Tensor1: TypeAlias = Annotated[Tensor, 1]
Tensor2: TypeAlias = Annotated[Tensor, 2]
Tensor3: TypeAlias = Annotated[Tensor, 3]
Tensor4: TypeAlias = Annotated[Tensor, 4]
Tensor5: TypeAlias = Annotated[Tensor, 5]
