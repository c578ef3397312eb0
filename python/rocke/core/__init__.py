"""The IR and its lowering, under the names that rocKE programs use."""

from rocke._lazy import submodules

__getattr__ = submodules(__name__, "arch", "ir", "lower_llvm", "python_engine")
