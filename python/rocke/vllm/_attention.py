"""The attention back end ROCKE, and its writes to the cache."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

from rocke.vllm._calls import HALVES, Attention, Batch, Cache, split_cache, write_cache
from rocke.vllm._support import takes, unsupported_device

_LARGEST_HEAD = 576
_WIDE_CACHES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2")
_ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


class RockeMetadataBuilder(AttentionMetadataBuilder):
    """The kernels divide a batch on the device, so this only hands on vLLM's own buffers."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_update_block_table = True
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **keywords: Any) -> None:  # abstract in the base class
        super().__init__(*args, **keywords)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        step = common_attn_metadata
        if isinstance(step.causal, Tensor):
            raise NotImplementedError(
                "rocke's attention takes one value of causal for a batch, not one for each request."
            )
        count = step.query_start_loc.shape[0] - 1
        return Batch(
            step.num_actual_tokens, step.query_start_loc, step.seq_lens[:count],
            step.block_table_tensor[:count], step.slot_mapping, step.causal,
        )  # fmt: skip

    def update_block_table(self, metadata: Batch, blk_table: Tensor, slot_mapping: Tensor) -> Batch:
        table = blk_table[: metadata.seq_lens.shape[0]]
        return replace(metadata, block_table=table, slot_mapping=slot_mapping)

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """Nothing is derived from the buffers, so nothing has gone stale."""


class RockeAttentionImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        chunk_lookback: int = -1,
        **others: Any,
    ) -> None:
        given = [name for name, value in others.items() if value is not None]
        if unknown := given + ["chunk_lookback"] * (chunk_lookback != -1):
            raise NotImplementedError(
                f"rocke's attention does not take {unknown[0]}. Choose another --attention-backend."
            )
        if kv_cache_dtype not in RockeAttentionBackend.supported_kv_cache_dtypes:
            raise NotImplementedError(f"rocke's attention takes no cache of {kv_cache_dtype}.")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        slopes = (
            None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )
        self._attention = Attention(
            self.scale, sliding_window, logits_soft_cap, slopes, sinks, envs.VLLM_BATCH_INVARIANT
        )
        # vLLM clears the attribute of this name when it frees the cache.
        self._kv_view_cache: tuple[Tensor, Tensor, Tensor] | None = None
        takes(f"{attn_type} attention")

    def _cache(self, layer: Any, kv_cache: Tensor) -> Cache:
        narrow = self.kv_cache_dtype in _FP8_CACHES
        if self._kv_view_cache is None or self._kv_view_cache[0] is not kv_cache:
            typed = kv_cache
            if narrow:
                e5m2 = self.kv_cache_dtype == "fp8_e5m2"
                typed = kv_cache.view(torch.float8_e5m2 if e5m2 else current_platform.fp8_dtype())
            self._kv_view_cache = (kv_cache, *split_cache(typed, self.head_size))
        _, k, v = self._kv_view_cache
        if not narrow:
            return Cache(k, v)
        return Cache(k, v, layer._k_scale.view(-1), layer._v_scale.view(-1))

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type not in _ENCODERS and kv_cache.numel() > 0:
            write_cache(key, value, self._cache(layer, kv_cache), slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError(
                "rocke's attention does not quantise its output, so it takes no output_scale or "
                "output_block_scale. Turn off the pass fuse_attn_quant."
            )
        if attn_metadata is None:  # vLLM is measuring its memory
            return output.zero_()
        if self.attn_type in _ENCODERS:
            self._attention.within_batch(query, key, value, attn_metadata, output)
        else:
            self._attention.over_cache(query, self._cache(layer, kv_cache), attn_metadata, output)
        return output


def _yes(cls: type) -> bool:
    return True


class RockeAttentionBackend(AttentionBackend):
    """What this does not declare, such as MLA or context parallelism, vLLM refuses by name."""

    supported_dtypes = list(HALVES)
    supported_kv_cache_dtypes = ["auto", *_WIDE_CACHES, *_FP8_CACHES]
    forward_includes_kv_cache_update = False

    supports_batch_invariance: Any = classmethod(_yes)
    supports_non_causal: Any = classmethod(_yes)
    supports_per_head_quant_scales: Any = classmethod(_yes)
    supports_sink: Any = classmethod(_yes)
    supports_sliding_window: Any = classmethod(_yes)

    @staticmethod
    def get_name() -> str:
        return "ROCKE"

    @staticmethod
    def get_impl_cls() -> type[RockeAttentionImpl]:
        return RockeAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[RockeMetadataBuilder]:
        return RockeMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """The kernels take any, but vLLM gives some layers the smallest, which would be slow."""
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _LARGEST_HEAD

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= _LARGEST_HEAD

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_ENCODERS)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: Any, kv_cache_dtype: str | None, *args: Any, **keywords: Any
    ) -> str | None:
        if _WIDE_CACHES.get(kv_cache_dtype or "auto", dtype) != dtype:
            return f"a cache of {kv_cache_dtype} needs a model of that type, not of {dtype}"
        return unsupported_device()
