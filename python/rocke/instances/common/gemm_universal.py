"""rocKE's universal GEMM spec, as a view of rocke's GEMM family.

The kernel takes (A, B, C, M, N, K), and three i32 strides in elements if it is batched. Its grid
is (ceil(N / tile_n), ceil(M / tile_m), batch).
"""

from dataclasses import dataclass, field, fields
from typing import Any

from rocke import _native
from rocke._native import KernelDef


@dataclass(frozen=True)
class TileSpec:
    """A workgroup's tile, its grid of waves, and the matrix atom."""

    tile_m: int
    tile_n: int
    tile_k: int
    warp_m: int
    warp_n: int
    warp_k: int = 1
    warp_tile_m: int = 32
    warp_tile_n: int = 32
    warp_tile_k: int = 16

    @property
    def mfmas_per_warp_m(self) -> int:
        return self.tile_m // (self.warp_m * self.warp_tile_m)

    @property
    def mfmas_per_warp_n(self) -> int:
        return self.tile_n // (self.warp_n * self.warp_tile_n)

    @property
    def k_atoms_per_tile_k(self) -> int:
        return self.tile_k // self.warp_tile_k


@dataclass(frozen=True)
class TraitSpec:
    """How the tile is scheduled. Tails are always masked, so pad_ fields change only the name."""

    pipeline: str = "compv4"  # mem: one LDS buffer; compv3: with scheduling hints; compv4: two
    scheduler: str = "intrawave"  # or interwave, which is ping-pong
    epilogue: str = "cshuffle"  # through LDS; or default, straight from registers
    pad_m: bool = False
    pad_n: bool = False
    pad_k: bool = False
    persistent: bool = False
    chiplet_swizzle: bool = False
    chiplet_wgm: int = 8
    chiplet_num_xcds: int = 8
    chiplet_chunk_size: int = 64
    waves_per_eu: int | None = None
    preshuffle_b: bool = False
    direct_to_lds: bool = False
    dtl_prefetch: bool = False
    lds_k_pad: int = 0
    lds_swizzle: bool = False
    # Above 1, as in rocKE, C is float32 whatever dtype_c says, and is added to: zero it first.
    split_k: int = 1


@dataclass(frozen=True)
class DataSpec:
    """Element types, and whether A, B and C are row-major (R) or column-major (C)."""

    dtype_a: str = "fp16"
    dtype_b: str = "fp16"
    dtype_c: str = "fp16"
    dtype_acc: str = "fp32"
    layout: str = "RCR"


@dataclass(frozen=True)
class UniversalGemmSpec:
    name: str
    tile: TileSpec
    trait: TraitSpec = field(default_factory=TraitSpec)
    data: DataSpec = field(default_factory=DataSpec)
    wave_size: int = 64
    block_size: int = 0  # 0 is as many threads as the waves have
    batched: bool = False

    def __post_init__(self) -> None:
        if self.block_size == 0:
            waves = self.tile.warp_m * self.tile.warp_n * self.tile.warp_k
            object.__setattr__(self, "block_size", waves * self.wave_size)

    def kernel_name(self) -> str:
        """The kernel's name in its binary."""
        tile, trait = self.tile, self.trait
        flags = {
            "pad": trait.pad_m or trait.pad_n or trait.pad_k,
            "pers": trait.persistent,
            "bat": self.batched,
            "preb": trait.preshuffle_b,
            "dtl": trait.direct_to_lds,
            "pref": trait.dtl_prefetch,
            f"spk{trait.split_k}": trait.split_k != 1,
        }
        parts = [
            self.name,
            self.data.dtype_a,
            f"t{tile.tile_m}x{tile.tile_n}x{tile.tile_k}",
            f"w{tile.warp_m}x{tile.warp_n}x{tile.warp_k}",
            f"wt{tile.warp_tile_m}x{tile.warp_tile_n}x{tile.warp_tile_k}",
            trait.pipeline,
            trait.scheduler,
            trait.epilogue,
            *(flag for flag, is_set in flags.items() if is_set),
        ]
        return _native.symbol_name("_".join(map(str, parts)))


def build_universal_gemm(spec: UniversalGemmSpec, arch: str = "gfx950") -> KernelDef:
    """The kernel. A spec that is not valid on `arch` is a ValueError that says why."""
    return _to_native(spec).build(arch)


def is_valid_spec(spec: UniversalGemmSpec, arch: str = "gfx950") -> tuple[bool, str]:
    """Whether the spec can be built for `arch`, and why not."""
    try:
        _to_native(spec).check(arch)
    except ValueError as error:
        return False, str(error)
    return True, "ok"


def _to_native(spec: UniversalGemmSpec) -> _native.UniversalGemm:
    tile = spec.tile
    values: dict[str, Any] = {
        "name": spec.kernel_name(),
        "tile": (tile.tile_m, tile.tile_n, tile.tile_k),
        "warps": (tile.warp_m, tile.warp_n, tile.warp_k),
        "warp_tile": (tile.warp_tile_m, tile.warp_tile_n, tile.warp_tile_k),
        **vars(spec.trait),
        **vars(spec.data),
        "waves_per_eu": spec.trait.waves_per_eu or 0,
        "wave_size": spec.wave_size,
        "block_size": spec.block_size,
        "batched": spec.batched,
    }
    native = _native.UniversalGemm()
    for key, value in values.items():
        if key.startswith("pad_"):
            continue
        try:
            setattr(native, key, bool(value) if isinstance(getattr(native, key), bool) else value)
        except TypeError:
            raise ValueError(f"gemm spec {spec.name!r}: {key} cannot be {value!r}.") from None
    return native


def _from_native(native: _native.UniversalGemm) -> UniversalGemmSpec:
    def taken(kind: Any) -> dict[str, Any]:
        return {f.name: getattr(native, f.name) for f in fields(kind) if hasattr(native, f.name)}

    trait = taken(TraitSpec)
    trait["waves_per_eu"] = native.waves_per_eu or None
    tile = TileSpec(*native.tile, *native.warps, *native.warp_tile)
    data = DataSpec(**taken(DataSpec))
    return UniversalGemmSpec(native.name, tile, TraitSpec(**trait), data, native.wave_size)
