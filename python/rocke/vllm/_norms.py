"""Norms. RMS norms are ops of vLLM's IR, so its own fusions still see them before we do."""

from typing import Any

from torch import Tensor
from vllm import envs, ir
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, LayerNorm
from vllm.platforms import current_platform

from rocke.vllm import _calls
from rocke.vllm._support import replace_class, takes

_PROVIDER = "rocke"


def _rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return _calls.rms_norm(x, weight, epsilon, invariant=envs.VLLM_BATCH_INVARIANT)


def _takes_rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    by_column = weight is None or (weight.shape == x.shape[-1:] and weight.dtype in _calls.FLOATS)
    return variance_size is None and x.dtype in _calls.FLOATS and by_column


def _add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, total = _calls.rms_norm(
        x, weight, epsilon, x_residual, invariant=envs.VLLM_BATCH_INVARIANT
    )
    return out, total


def _takes_add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float,
    variance_size: int | None = None,
) -> bool:  # fmt: skip
    alike = x_residual.dtype == x.dtype and x_residual.shape == x.shape
    return alike and _takes_rms_norm(x, weight, epsilon, variance_size)


class RockeGemmaRMSNorm(GemmaRMSNorm):
    """vLLM's own takes a launch to add 1 to the weight."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        weight, eps = self.weight.data, self.variance_epsilon
        if not _takes_add_rms_norm(x, x if residual is None else residual, weight, eps):
            return super().forward(x, residual)
        invariant = envs.VLLM_BATCH_INVARIANT
        return _calls.rms_norm(x, weight, eps, residual, offset=1.0, invariant=invariant)


class RockeLayerNorm(LayerNorm):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        takes("layer norms")

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype not in _calls.FLOATS:
            return super().forward(x)
        weight = None if self.weight is None else self.weight.data
        bias = None if self.bias is None else self.bias.data
        return _calls.layer_norm(x, weight, bias, self.eps, invariant=envs.VLLM_BATCH_INVARIANT)


def replace_norms() -> None:
    ir.ops.rms_norm.register_impl(_PROVIDER, supports_args=_takes_rms_norm)(_rms_norm)
    ir.ops.fused_add_rms_norm.register_impl(_PROVIDER, supports_args=_takes_add_rms_norm)(
        _add_rms_norm
    )
    theirs = current_platform.get_default_ir_op_priority

    def ours_first(vllm_config: Any) -> Any:
        """What the user names in --ir-op-priority still comes before these defaults."""
        takes("RMS norms")
        priority = theirs(vllm_config)
        priority.rms_norm = [_PROVIDER, *priority.rms_norm]
        priority.fused_add_rms_norm = [_PROVIDER, *priority.fused_add_rms_norm]
        return priority

    current_platform.get_default_ir_op_priority = ours_first
    replace_class(GemmaRMSNorm, RockeGemmaRMSNorm)
    replace_class(LayerNorm, RockeLayerNorm)
