"""What the sanitizer finds in AITER's attention kernels, and is true of them."""

import re
from pathlib import Path

_READ_IN_FLIGHT = (
    "A wave passes a barrier before its reads of LDS are done, and another then writes there."
)
_LOAD_WITHOUT_BARRIER = (
    "A wave starts a load into a buffer in LDS that the others may still be reading."
)
_CLEARS_EARLY = "A wave clears LDS for its second tile while the others still read dk of the first."

# A pattern to find in a kernel's path, a kind of finding, and what the kernel does. Of two rows of
# one kind, the later holds.
_FINDINGS = (
    (
        r"gfx950/fmha_v3_fwd/fwd_hd(192|\d+_fp8)|gfx950/fmha_v4_fwd/(?!.*f4f4)",
        "race",
        _LOAD_WITHOUT_BARRIER,
    ),
    (r"gfx950/fmha_v3_fwd/fwd_hd192|gfx950/fmha_v4_fwd", "missing-wait", _READ_IN_FLIGHT),
    (
        r"gfx950/fmha_v3_fwd/fwd_hd\d+_fp8|fwd_hd128_(mxfp6|f6f4)",
        "missing-wait",
        f"It uses registers after a wait that leaves their reads of LDS pending. {_READ_IN_FLIGHT}",
    ),
    (
        r"fwd_hd128_f4f4",
        "missing-wait",
        "A wave reads scales from LDS before the wave that loads them has waited for them.",
    ),
    (
        r"gfx950/.*fwd_hd128_bf16_causal",
        "race",
        "A wave loads its second tile of queries into LDS while the others still read the values "
        "of the first.",
    ),
    (
        r"gfx950/.*fwd_hd128_bf16_causal",
        "missing-wait",
        "A wave passes a tile's last barrier with accesses to LDS in flight, and another then "
        "loads the next tile there.",
    ),
    (
        r"gfx942/.*bwd_hd128_.*_a(16|32(_rt[a-z]+)?\.co)|bwd_hd64_.*_a(16|32.*_group)",
        "missing-wait",
        _READ_IN_FLIGHT,
    ),
    (
        r"gfx942/.*bwd_hd128_bf16_a16_rt[a-z]+_pddv",
        "missing-wait",
        f"{_READ_IN_FLIGHT} It also loads two arguments twice, with no wait between the loads.",
    ),
    (r"gfx942/.*dq_convert", "missing-wait", "It stores what it read from LDS with no wait."),
    (r"_swa_", "out-of-bounds", "It reads past the ends of the log-sum-exp and the row sums."),
    (r"gfx950/.*bwd_hd128_.*causal", "race", _CLEARS_EARLY),
    (
        r"gfx950/.*bwd_hd128_.*causal_br_a32_psskddv\.co",
        "race",
        f"{_CLEARS_EARLY} Its last tile also overwrites dk and dv of the next sequence.",
    ),
    (
        r"gfx950/.*bwd_hd128_.*causal_br_a32_psskddv\.co",
        "out-of-bounds",
        "It writes a whole last tile of dk and dv, even where the keys end sooner.",
    ),
    (
        r"fmha_v4_fwd/fwd_hd128_(mx|f[46]f4)",
        "out-of-bounds",
        "It reads scales past the last token, for the rest of its tile or for tiles after it.",
    ),
)


def findings_of(file: Path) -> dict[str, str]:
    name = file.as_posix().rpartition("/hsa/")[2]
    return {kind: what for pattern, kind, what in _FINDINGS if re.search(pattern, name)}
