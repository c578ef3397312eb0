"""Putting a model's linear and norm layers on rocke's kernels, and taking them off."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from math import isqrt

from torch import nn

from rocke.torch._accelerate.changes import undo_all
from rocke.torch._layers import Forward, is_slower, put_on_rocke, recognize, take_off_rocke
from rocke.torch._trials import Timer, Trial, run_trials


@dataclass
class Swap:
    """What `swap_layers` did. Print it for the table. As a context manager it undoes itself."""

    swapped: dict[str, nn.Module] = field(default_factory=dict, repr=False)
    # By name, each module that computes with its weights on PyTorch's ops, with the reason.
    kept: dict[str, str] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)

    def undo(self) -> None:
        for layer in self.swapped.values():
            take_off_rocke(layer)
        self.swapped.clear()

    def __enter__(self) -> "Swap":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __str__(self) -> str:
        lines = self._table() if self.trials else []
        lines.append(f"{len(self.swapped)} layers run on rocke.")
        for reason, count in Counter(self.kept.values()).items():
            first = next(name for name, its in self.kept.items() if its == reason) or "the model"
            lines.append(f"Kept {first}{f' and {count - 1} more' if count > 1 else ''}: {reason}.")
        return "\n".join(lines)

    def _table(self) -> list[str]:
        rows = [
            [
                "layer",
                "input",
                "weight",
                "calls",
                "error",
                "PyTorch's",
                "µs",
                "PyTorch's",
                "runs on",
            ]
        ]
        for trial in self.trials:
            layers = [self.swapped[name] for name in trial.layers if name in self.swapped]
            ours = any(not is_slower(layer, trial.rows) for layer in layers)
            times = (trial.seconds, trial.torch_seconds)
            rows.append(
                [trial.kind, trial.input, trial.weight, str(trial.calls)]
                + [f"{error:.1e}" for error in (trial.error, trial.torch_error)]
                + ["-" if seconds is None else f"{seconds * 1e6:.1f}" for seconds in times]
                + ["rocke" if ours else "PyTorch"]
            )
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join(
                f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<>>>>><", widths)
            ).rstrip()
            for row in rows
        ]
        for device in {trial.device.name: trial.device for trial in self.trials}.values():
            how = "Emulated" if device.emulated else f"Measured on {device.product}"
            lines.append(f"{how} ({device.name}).")
        return lines


def swap_layers(
    model: nn.Module,
    example: Callable[[], object] | None = None,
    *,
    timer: Timer | None = None,
    keep_faster: bool = True,
) -> Swap:
    """Runs the model's linear and norm layers on rocke's kernels, in place.

    The layers stay the same objects, with the same parameters, hooks and state_dict.

    Args:
        example: runs the model on typical input, such as `lambda: model.generate(**prompt)`. Each
            shape that a layer meets is then checked and timed against PyTorch's op, and a layer
            that fails or is never reached stays as it is. Without it nothing is checked.
        timer: `eager_seconds` by default, or `graph_seconds` for a model that will be captured.
            On the emulator nothing is timed by default.
        keep_faster: leave to PyTorch the shapes at which it is faster. A number of rows that the
            example did not have goes as the nearest that it had.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"swap_layers takes a torch.nn.Module, not a {type(model).__name__}.")
    if example is not None and not callable(example):
        raise TypeError("example is a function that runs the model, such as lambda: model(x).")
    swap = Swap()
    layers: dict[str, tuple[nn.Module, Forward]] = {}
    for name, layer in model.named_modules():
        forward = recognize(layer)
        if isinstance(forward, str):
            swap.kept[name] = forward
        elif forward is not None:
            layers[name] = layer, forward
    if example is not None:
        swap.trials = run_trials(layers, example, timer)
    for name, (layer, forward) in layers.items():
        trials = [trial for trial in swap.trials if name in trial.layers]
        if example is not None and not trials:
            swap.kept[name] = "the example gave it nothing that rocke takes"
        elif failures := [trial.failure for trial in trials if trial.failure]:
            swap.kept[name] = failures[0].rstrip(".")
        elif keep_faster and trials and all(trial.slower for trial in trials):
            swap.kept[name] = "PyTorch is faster"
        else:
            put_on_rocke(layer, forward)
            layer._rocke_slower = _slower_ranges(trials) if keep_faster else ()
            swap.swapped[name] = layer
    return swap


def restore_layers(model: nn.Module) -> None:
    """Undoes `swap_layers` and `accelerate`, also in a copy of the model that they were given."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"restore_layers takes a torch.nn.Module, not a {type(model).__name__}.")
    for layer in model.modules():
        undo_all(layer)
        take_off_rocke(layer)


def _slower_ranges(trials: list[Trial]) -> tuple[tuple[int, int], ...]:
    """The row counts that are nearest, by ratio, to one at which PyTorch was faster."""
    counts = sorted({trial.rows for trial in trials})
    slower = {trial.rows for trial in trials if trial.slower}
    ends = [-1, *(isqrt(a * b) for a, b in zip(counts, counts[1:])), sys.maxsize]
    return tuple((ends[i] + 1, ends[i + 1]) for i, rows in enumerate(counts) if rows in slower)
