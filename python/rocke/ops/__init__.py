"""Ops on arrays: NumPy's (with ml_dtypes), PyTorch's, or anything with DLPack.

They take any strides and offset, and return the same kind of array. Arrays on a GPU run there, on
their framework's current stream. Host arrays go to `device=`.
"""

from rocke._invoke import explain as explain
from rocke.ops._gemm import gemm as gemm
from rocke.ops._gemm import gemm_configs as gemm_configs
