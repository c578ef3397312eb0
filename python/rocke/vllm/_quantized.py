"""Kernels for vLLM's quantised linear layers: integer weights, as in GPTQ and AWQ, and fp8."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearKernel
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.parameter import permute_param_layout_
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

from rocke.vllm import _calls
from rocke.vllm._support import takes

_CENTRED = (scalar_types.uint4b8, scalar_types.uint8b128)
_WITH_ZERO_POINTS = (scalar_types.uint4, scalar_types.uint8)
_GROUP_STEP = 16  # gemm's groups along K are multiples of this


class _Kernel:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None  # the plug-in has checked the GPU

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class RockeIntegerKernel(_Kernel, MPLinearKernel):
    """Weights of 4 or 8 bits, with scales by group or by column, beside 16-bit activations."""

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def can_implement(cls, c: Any) -> tuple[bool, str | None]:
        k, n = c.partition_weight_shape
        group = k if c.group_size == -1 else min(c.group_size, k)
        reason = None
        if c.weight_type not in (_WITH_ZERO_POINTS if c.zero_points else _CENTRED):
            reason = (
                f"they hold {c.weight_type} {'with' if c.zero_points else 'with no'} zero points"
            )
        elif c.act_type not in _calls.HALVES or c.out_type not in (None, c.act_type):
            reason = f"they take {c.act_type} to {c.out_type or c.act_type}"
        elif k % group or group % _GROUP_STEP or (c.zero_points and n % 8):
            reason = f"a weight of {k} by {n} has groups of {group}"
        return takes("linear layers with integer weights", reason), reason

    def process_weights_after_loading(self, layer: Any) -> None:
        bits, has_zeros = self.config.weight_type.size_bits, self.config.zero_points

        def codes(words: Any) -> Tensor:
            rows = permute_param_layout_(words, input_dim=1, output_dim=0, packed_dim=1).data
            return _calls.integer_codes(rows, bits, centred=not has_zeros)

        def scales(table: Any) -> Tensor:
            return permute_param_layout_(table, input_dim=0, output_dim=1).data.contiguous()

        def zeros(words: Any) -> Tensor:
            groups = permute_param_layout_(words, input_dim=0, output_dim=1, packed_dim=1).data
            return _calls.zero_points(groups, bits)

        self._transform_param(layer, self.w_q_name, codes)
        self._transform_param(layer, self.w_s_name, scales)
        if has_zeros:
            self._transform_param(layer, self.w_zp_name, zeros)
        else:
            self._retire_unused_zp(layer)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = self._get_weight_params(layer)
        return _calls.integer_product(x, *weight, bias=bias, invariant=envs.VLLM_BATCH_INVARIANT)


class RockeFp8Kernel(_Kernel, Fp8LinearKernel):
    """Scales by tensor, token or column. vLLM quantises the activations."""

    @classmethod
    def can_implement(cls, c: Any) -> tuple[bool, str | None]:
        a, b = c.activation_quant_key.scale.group_shape, c.weight_quant_key.scale.group_shape
        reason = None
        if not all(g.is_per_tensor() or g.is_per_token() or g.is_per_channel() for g in (a, b)):
            reason = f"their scales are for blocks of {tuple(a)} and {tuple(b)}"
        elif envs.VLLM_BATCH_INVARIANT:
            reason = "under VLLM_BATCH_INVARIANT, vLLM calls only its own kernels for them"
        return takes("fp8 linear layers", reason), reason

    def apply_scaled_mm(
        self, *, A: Tensor, B: Tensor, out_dtype: Any, As: Tensor, Bs: Tensor,
        bias: Tensor | None, output_shape: list[int],
    ) -> Tensor:  # fmt: skip
        scales: dict[str, Any] = {"scale_a": As.reshape(-1, 1), "scale_b": Bs.reshape(1, -1)}
        return _calls.product(A, B, bias=bias, out_dtype=out_dtype, **scales).view(output_shape)


class RockeFp8BlockKernel(_Kernel, Fp8BlockLinearKernel):
    """Scales by block, as DeepSeek's. vLLM quantises the activations."""

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        a, b = config.activation_quant_key.scale, config.weight_quant_key.scale.group_shape
        reason = None
        if a.static:
            reason = "their activations have static scales"
        elif min(b) < 1 or b.col % _GROUP_STEP or tuple(a.group_shape) != (1, b.col):
            reason = f"their scales are for blocks of {tuple(a.group_shape)} and {tuple(b)}"
        return takes("fp8 linear layers with block scales", reason), reason

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        params = self._get_layer_params(layer)
        replace_parameter(layer, params.block_scale_attr, params.block_scale.data.float())

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        columns, depth = self.weight_group_shape
        return _calls.product(
            A, B.t(), scale_a=As, scale_b=Bs.t(), block_a=[1, depth], block_b=[depth, columns],
            out_dtype=self.config.out_dtype, invariant=envs.VLLM_BATCH_INVARIANT,
        )  # fmt: skip


def add_kernels() -> None:
    platform = current_platform._enum
    for kernel, kind, candidates in (
        (RockeIntegerKernel, "mp", linear._POSSIBLE_KERNELS),
        (RockeFp8Kernel, "fp8", linear._POSSIBLE_FP8_KERNELS),
        (RockeFp8BlockKernel, "fp8_block", linear._POSSIBLE_FP8_BLOCK_KERNELS),
    ):
        linear.register_linear_kernel(kernel, platform, kind)
        # That puts it last, and vLLM takes the first kernel that can run a layer.
        candidates[platform].insert(0, candidates[platform].pop())
