"""Random layers as checkpoints store them, each with the weight [..., K, N] that it stands for."""

import gguf
import ml_dtypes
import numpy as np

from rocke import quantize

GGUF = ("Q4_0", "Q8_0", "Q4_K", "Q6_K")
KINDS = ("gptq", "gptq_reordered", "gptq8", "awq", "mxfp4", *GGUF)


def words(codes, bits, axis):
    """int32, each with neighbours along `axis` from its low bits up."""
    codes = np.moveaxis(codes.astype(np.uint32) & 2**bits - 1, axis, -1)
    fields = codes.reshape(*codes.shape[:-1], -1, 32 // bits) << np.arange(0, 32, bits)
    return np.ascontiguousarray(np.moveaxis(fields.sum(-1).astype(np.uint32), -1, axis)).view("i4")


def _groups(random, shape, bits, size):
    table = (*shape[:-2], -(-shape[-2] // size), shape[-1])
    scales = (random.uniform(0.5, 2, table) / 2**bits).astype(np.float16)
    return random.integers(0, 2**bits, shape), random.integers(0, 2**bits, table), scales


def _weight(codes, zeros, scales, groups):
    groups = np.broadcast_to(groups[..., None], codes.shape)
    zeros, scales = (np.take_along_axis(x.astype(np.float64), groups, -2) for x in (zeros, scales))
    return (codes - zeros) * scales


def gptq(random, shape, bits=4, size=64, version=1, reordered=False, symmetric=False):
    codes, zeros, scales = _groups(random, shape, bits, size)
    if symmetric:
        zeros[...] = 2 ** (bits - 1)
    groups = np.broadcast_to(np.arange(shape[-2], dtype=np.int32) // size, shape[:-1])
    groups = random.permuted(groups, axis=-1) if reordered else groups
    tensors = {
        "qweight": words(codes, bits, -2),
        "qzeros": words(zeros - (version == 1), bits, -1),
        "scales": scales,
        "g_idx": groups.copy(),
    }
    return tensors, _weight(codes, zeros, scales, groups)


def awq(random, shape, size=64):
    def interleaved(x):
        return words(x.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(x.shape), 4, -1)

    codes, zeros, scales = _groups(random, shape, 4, size)
    tensors = {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales}
    return tensors, _weight(codes, zeros, scales, np.arange(shape[-2]) // size)


def mxfp4(random, shape):
    table = (*shape[:-2], shape[-1], shape[-2] // 32)
    blocks = random.integers(0, 256, (*table, 16), np.uint8)
    scales = random.integers(120, 128, table, np.uint8)
    values = np.stack([blocks & 15, blocks >> 4], -1).view(ml_dtypes.float4_e2m1fn)
    weight = values.astype(np.float64) * np.exp2(scales - 127.0)[..., None, None]
    return {"blocks": blocks, "scales": scales}, weight.reshape(*table[:-1], -1).swapaxes(-1, -2)


def gguf_tensor(random, shape, kind, scale=1.0):
    """Random bytes, but for the float16 scales."""
    tensor_type = gguf.GGMLQuantizationType[kind]
    weights, size = gguf.GGML_QUANT_SIZES[tensor_type]
    blocks = random.integers(0, 256, (*shape[:-2], shape[-1], shape[-2] // weights, size), np.uint8)
    halves = blocks.view(np.float16)
    own = halves[..., -1:] if kind == "Q6_K" else halves[..., : 2 if kind == "Q4_K" else 1]
    scale /= {"Q4_0": 8, "Q8_0": 128, "Q4_K": 512, "Q6_K": 2048}[kind]
    own[...] = random.uniform(0.5, 1, own.shape) * random.choice([-scale, scale], own.shape)
    data = blocks.reshape(*blocks.shape[:-2], -1)
    weight = gguf.dequantize(data, tensor_type).astype(np.float64).swapaxes(-1, -2)
    return {"data": data, "tensor_type": tensor_type}, weight


def checkpoint(random, shape, kind):
    """(loader, its arguments, weight) for one of KINDS."""
    if kind in GGUF:
        return quantize.from_gguf, *gguf_tensor(random, shape, kind)
    if kind.startswith("gptq"):
        made = gptq(random, shape, 8 if kind == "gptq8" else 4, reordered="reordered" in kind)
        return quantize.from_gptq, *made
    return getattr(quantize, f"from_{kind}"), *{"awq": awq, "mxfp4": mxfp4}[kind](random, shape)


def loaded(random, shape, kind):
    """(keywords of gemm, weight)."""
    loader, tensors, weight = checkpoint(random, shape, kind)
    return loader(**tensors), weight
