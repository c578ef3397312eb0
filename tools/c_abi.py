"""rocke's C ABI through ctypes, with each signature read from the headers."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

HEADERS = Path(__file__).resolve().parents[1] / "include/rocke"
_NUMBERS = {
    "int": ctypes.c_int,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "double": ctypes.c_double,
    "rocke_status": ctypes.c_int,
    "void": None,
}


class Failure(Exception):
    """A status other than ROCKE_OK, as its name and rocke_last_error()."""


def declarations(*headers: str) -> dict[str, tuple[str, list[str]]]:
    """The result and parameters of each function."""
    pattern = r"^([a-z][\w *]*?) (rocke_\w+)\(([^)]*)\);"
    return {
        name: (result, [] if parameters == "void" else parameters.split(","))
        for header in headers
        for result, name, parameters in re.findall(pattern, (HEADERS / header).read_text(), re.M)
    }


class Library:
    """`c.kernel_lower(...)` calls rocke_kernel_lower.

    A str goes in as UTF-8. A failure raises, and a new handle is returned, as bytes if it is a
    rocke_bytes. `c.raw` has the functions as they are.
    """

    def __init__(self, path: Path) -> None:
        self.raw = ctypes.CDLL(str(path))
        self._declared = declarations(*(header.name for header in HEADERS.iterdir()))
        statuses = re.findall(r"ROCKE_ERROR_(\w+) = (\d+)", (HEADERS / "base.h").read_text())
        self._statuses = {int(number): name for name, number in statuses}
        for name, (result, parameters) in self._declared.items():
            if function := getattr(self.raw, name, None):
                is_text = result == "const char*" and name != "rocke_bytes_data"
                function.restype = ctypes.c_char_p if is_text else _ctype(result)
                function.argtypes = [_ctype(parameter) for parameter in parameters]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self.raw, f"rocke_{name}")
        result, parameters = self._declared[f"rocke_{name}"]
        makes = bool(parameters) and "**" in parameters[-1]

        def call(*arguments: Any) -> Any:
            handle = ctypes.c_void_p()
            given = [each.encode() if isinstance(each, str) else each for each in arguments]
            value = function(*given, *[ctypes.byref(handle)] * makes)
            if result != "rocke_status":
                return value.decode() if isinstance(value, bytes) else value
            if value != 0:
                raise Failure(f"{self._statuses[value]}: {self.last_error()}")
            if not makes or "rocke_bytes" not in parameters[-1]:
                return handle.value
            with self.owning("bytes", handle.value):
                return ctypes.string_at(self.bytes_data(handle), self.bytes_size(handle))

        return call

    @contextmanager
    def owning(self, kind: str, handle: Any) -> Iterator[Any]:
        try:
            yield handle
        finally:
            getattr(self, f"{kind}_free")(handle)


def _ctype(declaration: str) -> Any:
    return ctypes.c_void_p if "*" in declaration else _NUMBERS[declaration.split()[0]]


def engine_path() -> Path:
    """The librocke.so that the Python extension uses."""
    from rocke import _native  # noqa: F401

    mapped = Path("/proc/self/maps").read_text().splitlines()
    return Path(next(line.split(maxsplit=5)[5] for line in mapped if "/librocke.so" in line))


@cache
def engine() -> Library:
    return Library(engine_path())
