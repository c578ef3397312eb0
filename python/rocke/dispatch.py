"""From a problem to a kernel, with the reason for the choice and the runners-up."""

from dataclasses import dataclass, replace
from numbers import Integral

from rocke import _native
from rocke._arrays import dtype_name
from rocke._invoke import explain as explain
from rocke._native import KernelDef, Plan
from rocke.instances.common.gemm_universal import (
    UniversalGemmSpec,
    _from_native,
    build_universal_gemm,
)

_LONGEST_GRID_AXIS = 65535


def dispatch(call: str, arch: str) -> Plan:
    """The plan for a call of any op, in text form: "softmax x=bf16[64,4096]". Needs no GPU."""
    return _native.plan_text(call, arch)


@dataclass(frozen=True)
class GemmRequest:
    """C[M, N] = A[M, K] B[N, K]', each packed by rows."""

    M: int
    N: int
    K: int
    arch: str
    dtype: str = "fp16"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kind, words = (Integral, "a whole number") if name.isupper() else (str, "a name")
            if not isinstance(value, kind):
                raise TypeError(f"a request's {name} is {words}, not {value!r}.")


@dataclass(frozen=True)
class DispatchResult:
    request: GemmRequest
    spec: UniversalGemmSpec
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    explanation: str

    def build(self) -> KernelDef:
        return build_universal_gemm(self.spec, self.request.arch)


def dispatch_gemm(request: GemmRequest) -> DispatchResult:
    """The kernel with rocKE's arguments, for the request's own dtype."""
    sizes = (request.M, request.N, request.K)
    native, explanation = _native.dispatch_universal_gemm(sizes, request.dtype, request.arch)
    spec = _from_native(native)
    tiles = (-(-int(request.N) // spec.tile.tile_n), -(-int(request.M) // spec.tile.tile_m))
    if max(tiles) > _LONGEST_GRID_AXIS:
        spec = replace(spec, trait=replace(spec.trait, persistent=True))
        explanation += "; it is persistent, since a grid's axis does not hold that many tiles"
    # No grid is empty. The one workgroup of an empty product writes nothing.
    x, y = (min(max(count, 1), _LONGEST_GRID_AXIS) for count in tiles)
    grid = (x, y, 1)
    return DispatchResult(request, spec, grid, (spec.block_size, 1, 1), explanation)


def dispatch_gemm_fp16(request: GemmRequest) -> DispatchResult:
    return dispatch_gemm(_of_type(request, "fp16"))


def dispatch_gemm_bf16(request: GemmRequest) -> DispatchResult:
    return dispatch_gemm(_of_type(request, "bf16"))


def _of_type(request: GemmRequest, dtype: str) -> GemmRequest:
    if dtype_name(request.dtype) != dtype_name(dtype):
        raise ValueError(
            f"dispatch_gemm_{dtype} was given a request for {request.dtype}. "
            f'Set dtype="{dtype}", or call dispatch_gemm.'
        )
    return request
