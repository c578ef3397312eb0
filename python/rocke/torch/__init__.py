"""rocke inside PyTorch: ops with autograd that torch.compile can trace, and models that use them.

Importing this registers the ops as `torch.ops.rocke`. docs/pytorch.md is the manual.
"""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "rocke.torch needs PyTorch. Install the build for your GPU, or run: "
        "pip install 'rocke[torch]'",
        name="torch",
    )

from rocke.torch import _second_derivatives  # noqa: F401
from rocke.torch._accelerate.model import accelerate
from rocke.torch._accelerate.result import Acceleration
from rocke.torch._activations import activation
from rocke.torch._attention import attention
from rocke.torch._causal_conv import causal_conv1d
from rocke.torch._conv import conv1d, conv2d, conv3d
from rocke.torch._delta import gated_delta_rule
from rocke.torch._embedding import embedding
from rocke.torch._gemm import gemm, linear
from rocke.torch._generate import generate, release
from rocke.torch._kernels import register_kernel
from rocke.torch._library import host_device
from rocke.torch._loss import linear_cross_entropy
from rocke.torch._mlp import mlp
from rocke.torch._moe import fused_moe, grouped_gemm, route
from rocke.torch._norms import layer_norm, rms_norm, softmax
from rocke.torch._operations import define_all
from rocke.torch._rotary import rotary
from rocke.torch._sdpa import scaled_dot_product_attention
from rocke.torch._swap import Swap, restore_layers, swap_layers
from rocke.torch._transformers import register_attention
from rocke.torch._trials import Trial, eager_seconds, graph_seconds

define_all()  # once the modules above have given their gradients

__all__ = [
    "Acceleration",
    "Swap",
    "Trial",
    "accelerate",
    "activation",
    "attention",
    "causal_conv1d",
    "conv1d",
    "conv2d",
    "conv3d",
    "eager_seconds",
    "embedding",
    "fused_moe",
    "gated_delta_rule",
    "gemm",
    "generate",
    "graph_seconds",
    "grouped_gemm",
    "host_device",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "mlp",
    "register_attention",
    "register_kernel",
    "release",
    "restore_layers",
    "rms_norm",
    "rotary",
    "route",
    "scaled_dot_product_attention",
    "softmax",
    "swap_layers",
]
