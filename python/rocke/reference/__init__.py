"""What each op should give, in NumPy's float64, and how far from that rounding may take it."""

from rocke.reference._gemm import gemm, gemm_error

__all__ = ["gemm", "gemm_error"]
