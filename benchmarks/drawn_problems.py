"""Problems of every family, drawn from a seed."""

import math
from typing import Any

from drawn.sizes import Sizes
from drawn.tensors import MOST_ELEMENTS, tensors_in

from rocke import tuning

MOST_FLOPS = 2**40
Fields = dict[str, Any]
Drawn = tuple[str, Fields]


class Draws(Sizes):
    """Each method gives an op and its fields."""

    def gemm(self) -> Drawn:
        kind = self.pick(
            *[{}] * 3,
            {"layout": "rr"},
            {"dtype": "f16", "bias": True, "activation": "gelu"},
            {"dtype": "fp8", "scales": "row"},
            {"dtype": "fp8", "scales": "block"},
            {"dtype": "w4a16"},
            {"dtype": "i8"},
            {"dtype": self.pick("f32", "tf32")},
            {"batch": self.size(2, 32)},
        )
        top = 2048 if "batch" in kind or kind.get("dtype") == "f32" else 16384
        n, k = (self.size(256, top, 128) for _ in "nk")
        return "gemm", {"dtype": "bf16", "m": self.size(1, top // 2), "n": n, "k": k} | kind

    def grouped(self) -> Drawn:
        n, k = (self.size(256, 4096, 128) for _ in "nk")
        sizes = {"m": self.size(16, 16384), "n": n, "k": k, "groups": self.pick(4, 8, 32, 64)}
        return "grouped_gemm", {"dtype": "bf16"} | sizes

    def heads(self, **more: Any) -> Fields:
        shared = self.pick(2, 4, 8, 16)
        sizes = {"heads": shared * self.pick(1, 1, 2, 4, 8), "kv_heads": shared}
        return {"dtype": "bf16", "head_dim": self.pick(64, 128, 128, 256)} | sizes | more

    def attention(self) -> Drawn:
        return self.pick("attention", "attention", "attention_backward"), self.heads(
            batch=self.size(1, 16), seqlen=self.size(128, 8192, 16), causal=self.pick(False, True)
        )

    def paged(self) -> Drawn:
        return "paged_attention", self.heads(
            batch=self.size(1, 128),
            seqlen=self.size(256, 16384),
            seqlen_q=self.pick(1, 1, 1, 4, 200),
            cache_dtype=self.pick(None, None, None, "fp8e4m3"),
            causal=True,
        )

    def append(self) -> Drawn:
        return "append_kv", self.heads(
            batch=self.size(1, 64), seqlen=1024, seqlen_q=self.size(1, 1024)
        )

    def convolution(self) -> Drawn:
        op = self.pick(*["conv2d"] * 3, "conv_data_grad", "conv_weight_grad", "conv1d", "conv3d")
        taps = 3 if op == "conv3d" else self.pick(1, 3, 3, 3, 5)
        channels = self.size(32, 512, 32)
        depthwise = self.random.random() < 1 / 6
        return op, {
            "batch": self.size(1, 64),
            "size": self.size(*{"conv1d": (256, 8192), "conv3d": (8, 32)}.get(op, (7, 128))),
            "channels": channels,
            "filters": channels if depthwise else self.size(32, 512, 32),
            "groups": channels if depthwise else 1,
            "kernel_size": taps,
            "padding": taps // 2,
            "stride": self.pick(1, 1, 2),
        }

    def pool(self) -> Drawn:
        sizes = {"batch": self.size(1, 64), "size": self.size(14, 112), "stride": self.pick(1, 2)}
        op = self.pick("max_pool", "avg_pool", "im2col")
        return op, sizes | {"channels": self.size(32, 256, 32)}

    def experts(self) -> Drawn:
        return "fused_moe", {
            "tokens": self.size(1, 4096),
            "experts": self.pick(8, 16, 64),
            "k": self.pick(2, 4),
            "hidden": self.size(512, 4096, 128),
            "inner": self.size(256, 4096, 128),
            "weight_dtype": self.pick(None, None, "fp8e4m3"),
        }

    def routing(self) -> Drawn:
        sizes = {"tokens": self.size(1, 16384), "experts": self.pick(8, 64, 256)}
        return self.pick("topk_softmax", "moe_sort"), sizes | {"k": self.pick(2, 4, 8)}

    def delta(self) -> Drawn:
        heads = self.pick(4, 8, 16)
        sizes = {"heads": heads, "value_heads": heads * self.pick(1, 2)}
        sizes |= {name: self.pick(64, 128, 128) for name in ("keys", "values")}
        if self.pick(False, True):
            return "gated_delta_step", sizes | {"batch": self.size(1, 256)}
        return "gated_delta_rule", sizes | {
            "batch": self.size(1, 16),
            "seqlen": self.size(128, 8192),
        }

    def rows(self) -> Drawn:
        plain = ("rms_norm", "layer_norm", "smooth_quant", "softmax", "reduce", "cast", "permute")
        op, more = self.pick(
            *((op, {}) for op in (*plain, "argmax")),
            ("rms_norm", {"residual": True}),
            *((op, {"axis": self.pick(0, 1)}) for op in ("softmax", "reduce")),
            ("elementwise", {"function": self.pick("silu", "add", "swiglu")}),
        )
        sizes = {"m": self.size(4, 65536), "n": self.size(128, 32768, self.pick(8, 64, 64, 256))}
        return op, sizes | {"dtype": self.pick("bf16", "bf16", "f32")} | more

    def rotary(self) -> Drawn:
        sizes = {"heads": self.pick(8, 32), "head_dim": self.pick(64, 128)}
        return "rotary", sizes | {"tokens": self.size(1, 16384)}


# How many of a hundred problems are of each kind.
SHARES = {
    Draws.gemm: 22,
    Draws.grouped: 4,
    Draws.experts: 5,
    Draws.routing: 3,
    Draws.attention: 14,
    Draws.paged: 10,
    Draws.append: 1,
    Draws.delta: 6,
    Draws.convolution: 13,
    Draws.pool: 2,
    Draws.rows: 19,
    Draws.rotary: 1,
}


def draw(seed: int, count: int, arch: str) -> list[Any]:
    draws = Draws(seed)
    problems = []
    for kind in draws.random.choices(list(SHARES), list(SHARES.values()), k=count):
        while True:
            op, fields = kind(draws)
            problem = tuning.problem(op, **fields)
            plan = problem.plan(arch)
            elements = sum(math.prod(shape) for _, _, shape, _ in tensors_in(plan.call))
            if plan.flops < MOST_FLOPS and elements < MOST_ELEMENTS:
                break
        problems.append(problem)
    return problems
