"""Show versions, drivers and devices, and why a GPU cannot be used."""

import argparse
import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import rocke
from rocke import _native, devices
from rocke.cli import flags, output

_PACKAGES = ("numpy", "ml_dtypes", "torch", "triton")
_VARIABLES = ("ROCM_PATH", "HSA_OVERRIDE_GFX_VERSION")
_NEEDS = {
    "hip": "ROCm 6.0 or later",
    "cuda": "CUDA 12.0 or later; 12.1 for global_add, 12.4 for fp8 mma.sync",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_json(parser)


def run(options: argparse.Namespace) -> int:
    report = examine()
    if options.json:
        print(output.to_json(report))
    else:
        output.print_rows(_rows(report))
    if report["problem"] is None:
        return 0
    print(f"rocke: error: {report['problem']}", file=sys.stderr)
    return output.FAILED


def examine() -> dict[str, Any]:
    """What a bug report needs to know of this machine."""
    default = problem = compiler = cache = None
    try:
        name, version, flavor = _native.describe_compiler("", "gfx950")
        compiler = {"name": name, "version": version, "flavor": flavor}
        cache = _examine_cache()
        default = _native.default_device()[0].name
    except (rocke.DeviceError, ValueError) as error:
        problem = str(error)
    return {
        "rocke": rocke.__version__,
        "location": str(Path(rocke.__file__).parent),
        "llvm": _native.llvm_version(),
        "compiler": compiler,
        "cache": cache,
        "tuning": _examine_tuning(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {name: _version_of(name) for name in _PACKAGES},
        "targets": _native.known_arches(),
        "drivers": [_examine_driver(status) for status in _native.driver_statuses()],
        "default_device": default,
        "problem": problem,
        "environment": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith("ROCKE_") or name.endswith("_VISIBLE_DEVICES") or name in _VARIABLES
        },
    }


def _version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _examine_cache() -> dict[str, Any]:
    folder, kernels, size, limit = _native.kernel_cache()
    where = os.fsdecode(folder) or None
    return {"folder": where, "kernels": kernels, "bytes": size, "limit_bytes": limit}


def _examine_tuning() -> dict[str, Any] | None:
    if not (path := _native.tuning_store_path()):
        return None
    try:
        store = _native.TuningStore.open(path)
    except ValueError as error:
        return {"file": os.fsdecode(path), "problems": 0, "notes": [str(error)]}
    return {"file": os.fsdecode(path), "problems": len(store.problems), "notes": store.notes}


def _describe_cache(cache: dict[str, Any]) -> str:
    if cache["folder"] is None:
        return "off"
    used = f"{cache['bytes'] / 2**20:.1f} of {cache['limit_bytes'] >> 20} MiB"
    return f"{cache['folder']}: {cache['kernels']} kernels, {used}"


def _examine_driver(status: _native.DriverStatus) -> dict[str, Any]:
    found, problem = [], status.problem
    for index in range(status.devices):
        try:
            gpu = devices.device(f"{status.name}:{index}")
        except rocke.DeviceError as error:
            problem = str(error)
            continue
        found.append(
            {key: getattr(gpu, key) for key in ("name", "product", "arch", "compute_units")}
        )
    return {
        "name": status.name,
        "library": status.library or None,
        "version": status.version or None,
        "needs": _NEEDS[status.name],
        "devices": found,
        "problem": problem or None,
    }


def _rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    packages = (f"{name} {version}" for name, version in report["packages"].items() if version)
    rows = [
        ("rocke", f"{report['rocke']} in {report['location']}"),
        ("LLVM", f"{report['llvm']}, built in"),
        ("Python", f"{report['python']} on {report['platform']}"),
        ("packages", ", ".join(packages)),
        ("targets", ", ".join(report["targets"])),
    ]
    if report["compiler"]:
        rows.append(("compiler", "{name}: {version}, flavor {flavor}".format(**report["compiler"])))
    if report["cache"]:
        rows.append(("cache", _describe_cache(report["cache"])))
    if tuning := report["tuning"]:
        summary = "{file}: {problems} problems".format(**tuning)
        rows.append(("tuning", "\n".join([summary, *tuning["notes"]])))
    for driver in report["drivers"]:
        found = "{version} from {library}\nrocke needs {needs}".format(**driver)
        lines = [found] if driver["library"] else []
        lines += [output.describe(devices.device(gpu["name"])) for gpu in driver["devices"]]
        if driver["problem"]:
            lines.append(driver["problem"].replace(". ", ".\n"))
        rows.append((driver["name"], "\n".join(lines)))
    if report["environment"]:
        rows.append(("settings", "\n".join(f"{k}={v}" for k, v in report["environment"].items())))
    default = report["default_device"]
    return [*rows, ("default", output.describe(devices.device(default)) if default else "none")]
