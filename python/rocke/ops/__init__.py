"""Ops on arrays: NumPy's (with ml_dtypes), PyTorch's, or anything with DLPack.

They take any strides and offset, and return the same kind of array. Arrays on a GPU run there, on
their framework's current stream. Host arrays go to `device=`.
"""

from rocke.ops._gemm import explain_gemm, gemm, gemm_configs

__all__ = ["explain_gemm", "gemm", "gemm_configs"]
