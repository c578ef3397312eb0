"""What each op should give, in NumPy's float64, and how far from that rounding may take it."""

from rocke.reference._elementwise import elementwise as elementwise
from rocke.reference._elementwise import elementwise_error as elementwise_error
from rocke.reference._elementwise import rotary as rotary
from rocke.reference._elementwise import rotary_error as rotary_error
from rocke.reference._gemm import gemm as gemm
from rocke.reference._gemm import gemm_error as gemm_error
from rocke.reference._gemm import product_error as product_error
from rocke.reference._rows import layer_norm as layer_norm
from rocke.reference._rows import norm_error as norm_error
from rocke.reference._rows import reduce as reduce
from rocke.reference._rows import reduce_error as reduce_error
from rocke.reference._rows import rms_norm as rms_norm
from rocke.reference._rows import smooth_quant_error as smooth_quant_error
from rocke.reference._rows import softmax as softmax
from rocke.reference._rows import softmax_error as softmax_error
from rocke.reference._conv import conv as conv
from rocke.reference._conv import conv_data_grad as conv_data_grad
from rocke.reference._conv import conv_weight_grad as conv_weight_grad
from rocke.reference._conv import conv_error as conv_error
from rocke.reference._conv import max_pool as max_pool
from rocke.reference._conv import avg_pool as avg_pool
from rocke.reference._conv import im2col as im2col
from rocke.reference._conv import pool_error as pool_error
