"""What each op should give, in NumPy's float64, and how far from that rounding may take it."""

from rocke.reference._gemm import gemm as gemm
from rocke.reference._gemm import gemm_error as gemm_error
