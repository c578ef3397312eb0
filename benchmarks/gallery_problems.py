"""The gallery at the sizes of language models, and the two sides that run it."""

import importlib
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
sys.path.insert(0, str(EXAMPLES / "gallery"))

from support import BF16, NAMES, Draw, Example, error, tolerance  # noqa: E402

__all__ = ["NAMES", "Draw", "Example", "error", "tolerance"]

SIDES = ("Triton", "rocke")
Config = dict[str, Any]


@dataclass(frozen=True)
class About:
    """A size that a seed varies, in multiples of `grain`."""

    usual: int
    grain: int = 16

    def drawn(self, generator: random.Random) -> int:
        return self.grain * round(self.usual * generator.uniform(0.6, 1.4) / self.grain)


_CUBE = {"m": About(4096), "n": About(4096), "k": About(4096)}
_ROWS = {"rows": About(8192), "n": About(4096)}
SIZES: dict[str, dict[str, Any]] = {
    "gemm": _CUBE,
    "gemm_fp8_blocks": {"m": About(4096), "n": About(4096), "k": About(7168, 128)},
    "gemm_w4a16": {"m": 64, "n": About(28672), "k": About(4096, 128)},
    "gemm_split_k": {"m": 256, "n": About(1024), "k": About(32768)},
    "gemm_grouped": {"m": About(8192), "n": About(4096), "k": About(2048), "groups": 8},
    "gemm_moe": {"tokens": About(4096), "n": About(2816), "k": About(2048), "count": 8},
    "gemm_swiglu": _CUBE,
    "attention": {"batch": 2, "heads": 32, "kv_heads": 8, "length": About(4096), "dim": 128},
    "attention_backward": {"heads": 32, "length": About(4096), "dim": 128, "run_forward": False},
    "attention_paged": {
        "batch": About(64, 1),
        "kv_heads": 8,
        "group": 8,
        "longest": About(2048),
        "dim": 128,
    },
    "linear_attention": {"heads": 128, "length": About(2048), "dim": 128, "values": 128},
    "cross_entropy": {"rows": About(2048), "vocabulary": About(50304)},
    "layer_norm_backward": {"rows": About(16384), "n": About(4096)},
    "dropout": {"n": About(2**25)},
    "top_p": {"rows": About(8192), "n": About(1024)},
    "selective_scan": {"batch": 2, "channels": About(2048), "length": About(2048)},
    "causal_conv": {"batch": 4, "length": About(2048), "channels": About(4096)},
    "histogram": {"n": About(2**25)},
    "softmax": _ROWS,
    "rms_norm": _ROWS,
    "rotary": {"tokens": About(8192), "heads": 32, "dim": 128},
    "quantize_fp8": {"rows": About(8192), "n": About(7168, 128)},
}


class Blank(Draw):
    """Leaves the large arrays as untouched zeros, and notes what belongs in them."""

    def __init__(self, arch: str, seed: int) -> None:
        super().__init__(arch, seed)
        self._noted: list[tuple[np.ndarray, float, float]] = []

    def normal(self, shape: Any, dtype: Any = BF16, scale: float = 1, mean: float = 0) -> Any:
        self._noted.append((np.zeros(shape, dtype), mean, scale))
        return self._noted[-1][0]

    def output(self, shape: Any, dtype: Any = BF16, fill: float = np.nan) -> Any:
        self.outputs.append(self.normal(shape, dtype, 0, fill))
        return self.outputs[-1]

    def distribution(self, x: np.ndarray) -> tuple[float, float] | None:
        """The mean and deviation of what belongs in x, unless it holds its values already."""
        found = (note[1:] for note in self._noted if note[0] is x or note[0] is x.base)
        return next(found, None)


def sizes_of(name: str, seed: int) -> dict[str, Any]:
    generator = random.Random(f"{name} {seed}")
    return {
        key: (size.drawn(generator) if seed else size.usual) if isinstance(size, About) else size
        for key, size in SIZES[name].items()
    }


def problem(name: str, arch: str, seed: int) -> tuple[dict[str, Any], Blank]:
    draw = Blank(arch, seed)
    return Example.named(name).problem(draw, **sizes_of(name, seed)), draw


def twin(name: str) -> ModuleType:
    return importlib.import_module(f"triton_twins.{name}")


def configs_of(name: str, side: str, arch: str) -> list[Config]:
    return (twin(name).CONFIGS if side == "Triton" else Example.named(name).configs).of(arch)


def launch_twin(name: str, arguments: dict[str, Any], config: Config) -> None:
    twin(name).launch(**arguments, **config, enable_fp_fusion=True)


@dataclass
class Trial:
    """One configuration of one side. It has a time, or else a failure."""

    side: str
    config: Config
    seconds: float | None = None
    failure: str = ""
    wrong: bool = False  # it ran, and gave a wrong result
    screened: bool = False  # it was timed only briefly, and others were quicker
    spills: bool = False
    doubt: str = ""  # why a modelled time may be far off

    @property
    def label(self) -> str:
        return " ".join(str(int(value)) for value in self.config.values()) + "*" * self.spills


def describe(failure: BaseException) -> str:
    lines = [line.strip() for line in str(failure).splitlines() if line.strip()]
    return f"{type(failure).__name__}: {' | '.join(lines[:3])}"[:400]
