"""The runtime under the names that rocKE programs use."""

from rocke._lazy import submodules

__getattr__ = submodules(__name__, "hip_module", "launcher")
