"""What the sanitizer finds in the mixtures of experts, by patterns in the names of their files."""

import re

# An `x` parts a tile's rows from its hidden units. The older files give only the units.
_WIDE_BLOCK_SCALED = r"blockscale.*(\dx|subGU_)(256|384)"
_SORTED_MXFP4 = "(?i:mxfp4)_g1u1_(?!flat)"
_SIXTEEN_BITS = "noquant|/fmoe_[bf]16$"
_LOST_OUTPUT = r"(gfx950/.*|fp16)_pertokenFp8_g1u1_vs_(silu|gelu)_1tg_32x128"

_FUSED = (
    (
        f"{_SIXTEEN_BITS}|{_SORTED_MXFP4}|{_WIDE_BLOCK_SCALED}|_ps_64x128",
        "race",
        "It fills a buffer in LDS again with no barrier after the other waves' reads of it.",
    ),
    (
        "a16.*16x256",
        "race",
        "It reads the quantised tokens from LDS with no barrier after the other waves' writes.",
    ),
    (
        f"{_LOST_OUTPUT}|{_SORTED_MXFP4}|pertokenFp8_g1u1_vs_(silu|gelu)_1tg_32x(?!128)"
        "|pertokenFp8_g1u1_silu_vs|atm_opt|(?i:int8).*smf|int8_g1u0$|blockscaleBf16_g1u1_ps"
        "|blockscale.*(32x|subGU_)(256|384)|a16.*1tg_16x128_pf3",
        "missing-wait",
        "It reads results from LDS and adds them to the output without waiting for the reads.",
    ),
    (
        f"{_SIXTEEN_BITS}|int4.*(256|512)",
        "missing-wait",
        "Its wait for the second product's weights allows too many loads to be pending.",
    ),
    (
        "g1u1.*[x_]192|tkw1.*32x64",
        "missing-wait",
        "It computes an address in a register that a load of unused scales may yet write.",
    ),
    (
        "MXfp4_g1u1_flat",
        "missing-wait",
        "It computes an address in a register that an unused read of LDS may yet write.",
    ),
    (
        "a16.*16x128_flat",
        "missing-wait",
        "The waves that have no token copy a load to LDS without waiting for it.",
    ),
    (
        "a16.*1tg_16x128_pf3",
        "missing-wait",
        "It uses its tokens and weights without waiting for their loads.",
    ),
    (
        "a16.*16x128_flat",
        "out-of-bounds",
        "It reads the row of the weights' scales that follows its own, also after the last.",
    ),
    (
        "emsort",
        "out-of-bounds",
        "It reads a token's choices four at a time, however many there are.",
    ),
    (
        "_pf2_16x",
        "uninitialized",
        "Two of its waves load scales at an offset from a register that nothing wrote.",
    ),
    (
        _LOST_OUTPUT,
        "uninitialized",
        "Its last loop reads results from LDS and never writes them there, so its answer is wrong.",
    ),
)

_FIRST_STAGE = (
    (
        "^(?!.*(blockscale|x64.*pf3|16x128.*pf3))|split",
        "race",
        "It writes its results to LDS with no barrier after the other waves' use of those bytes.",
    ),
    (
        "^(?!.*(x64.*pf2|blockscale.*16x128.*pf2))",
        "missing-wait",
        "It writes to LDS where a load that ran ahead of the last step may yet arrive.",
    ),
)


def fused_findings(arch: str, stem: str) -> dict[str, str]:
    return _findings(_FUSED, f"{arch}/{stem}")


def first_stage_findings(stem: str, split: bool) -> dict[str, str]:
    return _findings(_FIRST_STAGE, f"{stem} split" if split else stem)


def is_spoiled(arch: str, stem: str) -> bool:
    return re.search(_LOST_OUTPUT, f"{arch}/{stem}") is not None


def _findings(rows: tuple[tuple[str, str, str], ...], name: str) -> dict[str, str]:
    found: dict[str, list[str]] = {}
    for pattern, kind, what in rows:
        if re.search(pattern, name):
            found.setdefault(kind, []).append(what)
    return {kind: " ".join(sentences) for kind, sentences in found.items()}
