"""The time model's account of launches on the emulator. Every figure here is modelled."""

import json
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from rocke import _native
from rocke._native import Device
from rocke.analysis import Occupancy, count_of


@dataclass(frozen=True)
class LoopInstruction:
    """Each figure is for one iteration of one wave."""

    address: int
    text: str
    count: float
    issue_cycles: float
    stalls: Mapping[str, float]  # cycles before it could issue, by cause
    bank_cycles: float
    bank_conflicts: float  # the part of bank_cycles that a better layout would save


@dataclass(frozen=True)
class LoopProfile:
    """The main loop in its steady state. Cycles are for one iteration of one wave."""

    address: int
    iterations: int
    iterations_measured: int
    cycles: float
    matrix_use: float  # from 0 to 1, over the four SIMDs
    matrix_idle: Mapping[str, float]  # by what the wave that uses the unit next is doing
    issue_cycles: float
    stalls: Mapping[str, float]
    bank_cycles: float
    bank_conflicts: float
    instructions: tuple[LoopInstruction, ...] = field(repr=False)

    def listing(self) -> str:
        """The loop's instructions, with the cycles that each costs."""
        lines = [f"{'address':>8} {'issue':>6} {'stall':>7} {'cause':<13}{'conflicts':>9}"]
        for line in self.instructions:
            stall = sum(line.stalls.values())
            cause = max(line.stalls, key=line.stalls.__getitem__, default="")
            conflicts = f"{line.bank_conflicts:.3g}" if line.bank_conflicts else ""
            lines.append(
                f"{line.address:#8x} {line.issue_cycles:6.1f} {f'{stall:.1f}' if stall else '':>7} "
                f"{cause:<13}{conflicts:>9}  {line.text}"
            )
        return "\n".join(lines)


@dataclass(frozen=True)
class Profile:
    """One launch."""

    kernel: str
    arch: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    vgprs: int
    spills: int
    lds_bytes: int
    occupancy: Occupancy
    resident: int  # workgroups side by side in the model: fewer than fit if the grid is small
    card: str  # whose clock, caches and memory the model took
    compute_units: int
    evidence: str  # those two in words, and whether that is uncalibrated
    calibrated: bool  # the model is fitted to AMD's times for this card with this many units
    seconds: float
    launch_seconds: float  # the part of them that goes to starting it and fetching its code
    lower_bound: bool  # a wave ran longer than the model follows, so the card needs more
    unfinished_inputs: bool  # its work depends on results that `partial` left out
    gigahertz: float  # that the power limit leaves
    cycles: float  # of that clock, after the launch
    bound: str  # "launch", "latency", or a key of `use`
    use: Mapping[str, float]  # from 0 to 1: products, vector, LDS, L2, HBM and atomics
    latency: int  # of memory under this load, in cycles
    instructions: float  # that all its waves execute
    l2_bytes: float
    hbm_bytes: float
    loop: LoopProfile | None  # None if no loop ran twice
    _launch: _native.ModelledLaunch = field(repr=False, compare=False)

    @property
    def doubt(self) -> str | None:
        """Why this partial profile may be far off."""
        if self.lower_bound:
            return "it runs longer than the model follows"
        return "its work depends on results that were left out" if self.unfinished_inputs else None

    def loop_at(self, latency: int) -> LoopProfile | None:
        """`loop`, had a load that misses L1 taken this many cycles."""
        if not 1 <= operator.index(latency) <= 1_000_000:
            raise ValueError(f"latency takes 1 to 1000000 cycles, but was given {latency}.")
        return _loop(json.loads(self._launch.loop_report(latency)))

    def as_dict(self) -> dict[str, Any]:
        report = {item.name: getattr(self, item.name) for item in fields(self) if item.compare}
        loop = self.loop and asdict(self.loop)
        return {**report, "occupancy": asdict(self.occupancy), "loop": loop}

    def rows(self) -> list[tuple[str, str]]:
        """A summary, as labels and values."""
        occupancy = str(self.occupancy)
        if self.resident < self.occupancy.workgroups:
            occupancy += f"; this grid gives it {self.resident}"
        spills = count_of(self.spills, "spill")
        start = f"after {self.launch_seconds * 1e6:.1f} us to start"
        busiest = sorted(self.use.items(), key=lambda item: -item[1])
        busy = [f"{name} {part:.0%}" for name, part in busiest if part >= 0.005]
        moved = f"{self.l2_bytes / 1e6:.1f} MB through L2, {self.hbm_bytes / 1e6:.1f} MB of HBM"
        rows = [
            ("resources", f"{self.vgprs} VGPRs, {spills}, {self.lds_bytes} bytes of LDS"),
            ("occupancy", occupancy),
            (
                "launch",
                f"{'at least ' * self.lower_bound}{self.seconds * 1e6:.1f} us, {self.evidence}",
            ),
            ("clock", f"{self.cycles:.0f} cycles at {self.gigahertz:.2f} GHz, {start}"),
            ("bound by", f"{self.bound}; busy: {', '.join(busy) or 'nothing'}"),
            ("memory", f"{moved}, {self.latency} cycles of latency"),
        ]
        if self.doubt:
            rows.append(("caution", self.doubt))
        loop = self.loop
        if loop is None:
            return [*rows, ("main loop", "none that ran twice")]
        span = f"over {loop.iterations_measured} of {loop.iterations}"
        rows.append(("main loop", f"{loop.cycles:.0f} cycles an iteration, modelled {span}"))
        if loop.matrix_use:
            idle = f"; idle for {_ranked(loop.matrix_idle)}" if loop.matrix_idle else ""
            rows.append(("matrix unit", f"{loop.matrix_use:.1%} busy{idle}"))
        rows.append(("a wave", _ranked({"issuing": loop.issue_cycles, **loop.stalls})))
        if loop.bank_cycles:
            conflicts = f"{loop.bank_conflicts:.4g} of a wave's {loop.bank_cycles:.4g} bank cycles"
            rows.append(("conflicts", conflicts))
        return rows

    def __str__(self) -> str:
        rows = [("kernel", f"{self.kernel} on {self.arch}"), *self.rows()]
        return "\n".join(f"{label:<13}{value}" for label, value in rows)


def profile(work: Callable[[], object], *, partial: bool = False) -> list[Profile]:
    """Calls work(), and models each launch that it makes on an emulator from this thread.

    With `partial`, launches are modelled and not run, apart from small ones with no matrix
    instruction, which run unchecked. That takes about a second at any size, and leaves the outputs
    unfinished.
    """
    if not callable(work):
        raise TypeError(f"profile takes a function that launches kernels, not {type(work)}.")
    if not isinstance(partial, bool):
        raise TypeError(f"partial is True or False, not {partial!r}.")
    launches = _native.profile_launches(work, partial)
    if not launches:
        raise ValueError(
            "there is nothing to profile: no kernel was launched on an emulator from this thread. "
            'Use a device such as "emu:gfx942", and a problem that is not empty.'
        )
    return [_profile(launch) for launch in launches]


def evidence(device: Device) -> str:
    """What a time from this device rests on: "measured on ..." or "modelled for ..."."""
    if device.emulated:
        return _native.time_evidence(device.arch, device.compute_units)
    return f"measured on {device.product}"


def timeline(profiles: Iterable[Profile]) -> str:
    """JSON for ui.perfetto.dev, with a track for each wave. A cycle shows as a microsecond."""
    return _native.timeline([profile._launch for profile in profiles])


def _profile(launch: _native.ModelledLaunch) -> Profile:
    report = json.loads(launch.report())
    report["loop"] = _loop(report["loop"])
    report["occupancy"] = Occupancy(**report["occupancy"])
    report["grid"], report["block"] = tuple(report["grid"]), tuple(report["block"])
    return Profile(**report, _launch=launch)


def _loop(report: dict[str, Any] | None) -> LoopProfile | None:
    if report is None:
        return None
    report["instructions"] = tuple(LoopInstruction(**line) for line in report["instructions"])
    return LoopProfile(**report)


def _ranked(cycles: Mapping[str, float]) -> str:
    largest_first = sorted(cycles.items(), key=lambda item: -item[1])
    shown = [item for item in largest_first if item[1] >= 1] or largest_first[:1]
    return ", ".join(f"{cause} {count:.0f}" for cause, count in shown)
