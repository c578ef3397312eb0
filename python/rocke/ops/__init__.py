"""Ops on arrays: NumPy's (with ml_dtypes), PyTorch's, or anything with DLPack.

They take any strides and offset, and return the same kind of array. Arrays on a GPU run there, on
their framework's current stream. Host arrays go to `device=`.
"""

from rocke._dynamo import decorate_functions as _decorate_functions
from rocke._invoke import explain as explain
from rocke.ops._attention import append_kv as append_kv
from rocke.ops._attention import attention as attention
from rocke.ops._attention import attention_backward as attention_backward
from rocke.ops._attention import paged_attention as paged_attention
from rocke.ops._conv import avg_pool as avg_pool
from rocke.ops._conv import conv1d as conv1d
from rocke.ops._conv import conv2d as conv2d
from rocke.ops._conv import conv3d as conv3d
from rocke.ops._conv import conv_data_grad as conv_data_grad
from rocke.ops._conv import conv_weight_grad as conv_weight_grad
from rocke.ops._conv import im2col as im2col
from rocke.ops._conv import max_pool as max_pool
from rocke.ops._delta import gated_delta_rule as gated_delta_rule
from rocke.ops._delta import gated_delta_step as gated_delta_step
from rocke.ops._elementwise import add as add
from rocke.ops._elementwise import cast as cast
from rocke.ops._elementwise import div as div
from rocke.ops._elementwise import elementwise as elementwise
from rocke.ops._elementwise import geglu as geglu
from rocke.ops._elementwise import gelu as gelu
from rocke.ops._elementwise import gelu_tanh as gelu_tanh
from rocke.ops._elementwise import maximum as maximum
from rocke.ops._elementwise import minimum as minimum
from rocke.ops._elementwise import mul as mul
from rocke.ops._elementwise import permute as permute
from rocke.ops._elementwise import relu as relu
from rocke.ops._elementwise import rotary as rotary
from rocke.ops._elementwise import sigmoid as sigmoid
from rocke.ops._elementwise import silu as silu
from rocke.ops._elementwise import sub as sub
from rocke.ops._elementwise import swiglu as swiglu
from rocke.ops._elementwise import tanh as tanh
from rocke.ops._elementwise import transpose as transpose
from rocke.ops._gemm import contract as contract
from rocke.ops._gemm import gemm as gemm
from rocke.ops._gemm import gemm_configs as gemm_configs
from rocke.ops._gemm import grouped_gemm as grouped_gemm
from rocke.ops._gemm import tf32_probe as tf32_probe
from rocke.ops._moe import fused_moe as fused_moe
from rocke.ops._moe import moe_sort as moe_sort
from rocke.ops._moe import topk_softmax as topk_softmax
from rocke.ops._rows import layer_norm as layer_norm
from rocke.ops._rows import max as max
from rocke.ops._rows import mean as mean
from rocke.ops._rows import min as min
from rocke.ops._rows import rms_norm as rms_norm
from rocke.ops._rows import smooth_quant as smooth_quant
from rocke.ops._rows import softmax as softmax
from rocke.ops._rows import sum as sum

_decorate_functions(globals())
