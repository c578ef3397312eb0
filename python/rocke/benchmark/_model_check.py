"""Checks the time model on a real AMD card, for `rocke selftest`."""

from collections.abc import Mapping, Sequence
from typing import Any

from rocke import profiling
from rocke._native import Device
from rocke.benchmark._measure import bench
from rocke.catalogue import Problem, problem
from rocke.emulator import open_emulator
from rocke.tuning._problems import host_arrays

_ROUNDS = 9

# By family. Between them they are bound by products, HBM and latency. None takes over 300 MB.
PROBLEMS: Mapping[str, Sequence[tuple[str, Mapping[str, Any]]]] = {
    "gemm": [
        ("gemm", {"m": 4096, "n": 4096, "k": 4096, "dtype": "bf16"}),
        ("gemm", {"m": 4096, "n": 4096, "k": 8192, "dtype": "i8"}),
        ("gemm", {"m": 512, "n": 4096, "k": 4096, "dtype": "bf16"}),
        ("gemm", {"m": 16, "n": 14336, "k": 4096, "dtype": "bf16"}),
    ],
    "attention": [
        ("attention", {"heads": 32, "seqlen": 4096}),
        ("attention", {"heads": 32, "seqlen": 4096, "causal": True}),
        ("attention_backward", {"heads": 32, "seqlen": 2048}),
        ("paged_attention", {"batch": 16, "heads": 32, "kv_heads": 8, "seqlen": 2048}),
    ],
    "rows": [
        ("rms_norm", {"m": 16384, "n": 4096}),
        ("rms_norm", {"m": 16, "n": 1024}),
    ],
}


def problems_of(family: str) -> list[Problem]:
    return [problem(op, **fields) for op, fields in PROBLEMS.get(family, ())]


def twin_of(device: Device) -> Device:
    """The emulator that stands for this card."""
    return open_emulator(device.arch, compute_units=device.compute_units)


def compare(each: Problem, device: Device) -> dict[str, Any]:
    """Its measured time on cold caches, and the model's for the same kernels on the same data."""
    report = bench(each, device=device, rounds=_ROUNDS, peers=False)
    twin, same = twin_of(device), each.replace(config=report.config or None)
    arrays, _ = host_arrays(same, twin)
    launches = profiling.profile(lambda: same.run(arrays, twin), partial=True)
    return {
        "config": report.config,
        "measured_seconds": report.times["rocke"].seconds,
        "predicted_seconds": sum(launch.seconds for launch in launches),
        "bound": max(launches, key=lambda launch: launch.seconds).bound,
        "doubt": next((launch.doubt for launch in launches if launch.doubt), None),
    }
