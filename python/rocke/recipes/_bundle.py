"""Many kernels and recipes in one indexed file."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import rocke
from rocke._files import native_path, replace_file
from rocke.recipes._documents import FinishedKernel, PathLike, Recipe, wrap


class Bundle(Mapping[str, FinishedKernel | Recipe]):
    """A bundle's entries by key. Each is read when it is asked for."""

    def __init__(self, source: PathLike | bytes) -> None:
        if isinstance(source, (bytes, bytearray, memoryview)):
            self._held = rocke._native.Bundle.of_bytes(bytes(source))
        else:
            self._held = rocke._native.Bundle.of_file(native_path(source))

    @staticmethod
    def create(
        path: PathLike,
        entries: Mapping[str, FinishedKernel | Recipe] | None = None,
        *,
        calls: Iterable[str] = (),
        arches: Iterable[str] = (),
    ) -> "Bundle":
        """Writes one, with code for each of `arches`, as `rocke-bundle create` does.

        A call is text such as "gemm a=f16[64,32] b=f16[32,16]", which is also its key.
        """
        for key, entry in (entries := entries or {}).items():
            if not isinstance(entry, (FinishedKernel, Recipe)):
                raise TypeError(f"entry {key!r} must be a Recipe or FinishedKernel, not {entry!r}.")
        held = {key: entry._held for key, entry in entries.items()}
        contents = rocke._native.write_bundle(held, _listed(calls), _listed(arches))
        replace_file(path, contents)
        return Bundle(path if Path(path).is_file() else contents)

    @property
    def arches(self) -> list[str]:
        """The targets that it has code for."""
        return self._held.targets

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._held.has_key(key)

    def __getitem__(self, key: str) -> FinishedKernel | Recipe:
        if key not in self:
            raise KeyError(key)
        return self.entry(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._held.keys)

    def __len__(self) -> int:
        return len(self._held.keys)

    def entry(self, key: str, arch: str | None = None) -> FinishedKernel | Recipe:
        """A call has one for each target."""
        return wrap(self._held.recipe(key, arch or ""))

    def code(self, key: str, arch: str) -> bytes:
        """The HSACO or PTX of an entry at its defaults, as stored. No upgrade changes it."""
        return self._held.code(key, arch)

    def to_json(self) -> str:
        return self._held.to_json()


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
