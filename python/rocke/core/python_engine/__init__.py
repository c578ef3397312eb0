"""The second engine: a finished kernel to LLVM IR text, with no native code.

It shares only the op table and the target table with the C++ emitter, and gives the same bytes.
"""

from rocke.core.arch import ArchTarget
from rocke.core.python_engine._function import write_module
from rocke.core.python_engine._reader import read_kernel
from rocke.core.python_engine._spelling import FLAVORS

__all__ = ["FLAVORS", "lower_text"]


def lower_text(text: str, arch: str | None = None, flavor: str = "llvm22") -> str:
    """Lowers the text form of a kernel as it is: no pass runs here.

    `arch` defaults to the target that the kernel was built for, else gfx950.
    """
    if (spellings := FLAVORS.get(flavor.strip().lower())) is None:
        raise ValueError(f"unknown LLVM flavor {flavor!r}. The flavors are {', '.join(FLAVORS)}.")
    kernel = read_kernel(text)
    target = ArchTarget.from_gfx(arch or kernel.arch or "gfx950")
    if kernel.arch and ArchTarget.from_gfx(kernel.arch) != target:
        problem = f"it was built for {kernel.arch}, and cannot be compiled for {target.gfx}"
    elif kernel.lds > target.lds_capacity_bytes:
        problem = (
            f"it needs {kernel.lds} bytes of LDS; {target.gfx} has {target.lds_capacity_bytes}"
        )
    elif kernel.cluster > 1 and "clusters" not in target.features:
        problem = f"{target.gfx} has no clusters of workgroups"
    else:
        return write_module(kernel, target, spellings)
    raise ValueError(f"kernel {kernel.name.decode(errors='replace')!r}: {problem}.")
