"""Experts of 16 bits or fp8. vLLM routes and exchanges the tokens, and runs shared experts."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.platforms import current_platform

from rocke.vllm import _calls
from rocke.vllm._support import replace_class, takes

_BACKEND = "rocke"
_FP8_WEIGHTS = (keys.kFp8Static128BlockSym, keys.kFp8StaticChannelSym, keys.kFp8StaticTensorSym)
_PLAIN = {
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu2",
}


def _gate(name: str, limit: float | None, alpha: float | None, beta: float | None) -> Any:
    """The keywords of fused_moe for one of vLLM's activations, or None if it has none."""
    if name == "swigluoai":  # vLLM fixes its constants at gpt-oss's, which are our defaults
        return {"activation": "swiglu_clamped", "interleaved": True}
    if name == "swigluoai_uninterleave" and limit is not None and beta == 1:
        return {"activation": "swiglu_clamped", "gate_limit": limit, "gate_alpha": alpha or 1.0}
    if name == "silu" and alpha in (None, 1) and beta in (None, 0):
        return {"activation": "swiglu", "gate_limit": limit}
    return {"activation": _PLAIN[name]} if name in _PLAIN and limit is None else None


def _by_row_and_group(scales: Tensor | None) -> Tensor | None:
    return scales if scales is None or scales.ndim == 3 else scales.view(scales.shape[0], -1, 1)


def _always(*args: Any) -> bool:
    return True


def _reason_to_leave(moe: Any, weight_key: Any) -> str | None:
    """Beyond what vLLM asks of every kernel."""
    constants = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition
    if moe.moe_backend not in ("auto", _BACKEND):
        return f"--moe-backend is {moe.moe_backend}"
    if moe.in_dtype not in _calls.HALVES:
        return f"they take {moe.in_dtype}"
    if moe.is_fused_shared_expert_requested:
        return "AITER is to fuse their shared expert"
    if _gate(moe.activation.value, *constants) is None:
        return f"their activation is {moe.activation.value}, with limit, alpha and beta {constants}"
    if weight_key == keys.kFp8Static128BlockSym and any(size % 128 for size in sizes):
        return f"their sizes {sizes} are not whole blocks of 128"
    return None


class RockeExperts(FusedMoEExpertsModular):
    _supports_batch_invariance = _supports_current_device = staticmethod(_always)
    _supports_expert_bias = _supports_no_act_and_mul = staticmethod(_always)
    expects_unquantized_inputs = True

    @staticmethod
    def is_supported_config(
        cls: type, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> tuple[bool, str | None]:
        _, refusal = FusedMoEExpertsModular.is_supported_config(
            cls, moe_config, weight_key, activation_key, activation_format
        )
        reason = _reason_to_leave(moe_config, weight_key) or refusal
        return takes("unquantised experts" if weight_key is None else "fp8 experts", reason), reason

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        """fused_moe finds a scale for each 128 activations."""
        dynamic = activation_key is not None and not activation_key.scale.static
        return keys.kFp8Dynamic128Sym if dynamic else activation_key

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        if weight_key is None:
            return activation_key is None
        return weight_key in _FP8_WEIGHTS and activation_key == keys.kFp8Dynamic128Sym

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in ("silu", "swigluoai", "swigluoai_uninterleave", *_PLAIN)

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        """The other ways to exchange tokens have layouts of their own."""
        parallel = moe_parallel_config
        return bool(parallel.use_ag_rs_all2all_kernels or not parallel.use_all2all_kernels)

    def workspace_shapes(self, M: int, N: int, K: int, *args: Any, **keywords: Any) -> Any:
        """Two of scratch and the result's. fused_moe takes its scratch from PyTorch."""
        return (0,), (0,), (M, K)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def apply(
        self, output: Tensor, hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor,
        topk_ids: Tensor, activation: Any, expert_map: Tensor | None,
        apply_router_weight_on_input: bool, **scratch_and_scales: Any,
    ) -> None:  # fmt: skip
        given = self.activation_config
        gate = _gate(activation.value, given.clamp_limit, given.alpha, given.beta)
        if gate is None:
            raise NotImplementedError(f"rocke's experts do not take {activation} with {given}.")
        if apply_router_weight_on_input:  # vLLM has done so
            topk_weights = torch.ones_like(topk_weights)
        _calls.experts(
            hidden_states, w1, w2, topk_weights, topk_ids, expert_map, output,
            bias_gate_up=self.w1_bias, bias_down=self.w2_bias,
            scale_gate_up=_by_row_and_group(self.w1_scale),
            scale_down=_by_row_and_group(self.w2_scale),
            invariant=envs.VLLM_BATCH_INVARIANT, **gate,
        )  # fmt: skip


class RockeMoEMethod(UnquantizedFusedMoEMethod):
    def __init__(self, moe: Any) -> None:
        taken, _ = RockeExperts.is_supported_config(
            RockeExperts, moe, None, None, moe.activation_format
        )
        if not taken:
            super().__init__(moe)
            return
        # This skips vLLM's choice among its own kernels. Triton's keeps the weights as loaded.
        super(UnquantizedFusedMoEMethod, self).__init__(moe)
        self.unquantized_backend, self.experts_cls = UnquantizedMoeBackend.TRITON, RockeExperts
        self.supports_pre_processed_weights = True


def replace_experts() -> None:
    # Only fp8 layers ask the platform for kernels.
    theirs = current_platform.get_moe_backends
    current_platform.get_moe_backends = lambda: {_BACKEND: RockeExperts, **theirs()}
    replace_class(UnquantizedFusedMoEMethod, RockeMoEMethod)
