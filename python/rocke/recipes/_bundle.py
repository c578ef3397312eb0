"""Many kernels and recipes in one indexed file."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rocke
from rocke._files import native_path, replace_file
from rocke.recipes._documents import FinishedKernel, PathLike, Recipe, wrap

if TYPE_CHECKING:
    from rocke._native import Plan
    from rocke.lang import Kernel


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
        entries: "Mapping[str, FinishedKernel | Recipe | Kernel[Any]] | None" = None,
        *,
        calls: Iterable[str] = (),
        arches: Iterable[str] = (),
        problems: "Mapping[str, Iterable[str | Plan]] | None" = None,
        candidates: int = 1,
    ) -> "Bundle":
        """Writes one, with code for each of `arches`, as `rocke-bundle create` does.

        A call is text such as "gemm a=f16[64,32] b=f16[32,16]", which is also its key.
        `problems` lists, by an entry's key, the calls that it must serve: text such as
        "x=f32[100] out=f32[100]", or what rocke.ops.explain gives. Each gets its tuned config.
        `candidates` is how many configurations each call and problem gets code for.
        """
        if not isinstance(candidates, int) or candidates < 1:
            raise ValueError(f"candidates is a positive whole number, not {candidates!r}.")
        texts = {key: _problem_texts(each) for key, each in (problems or {}).items()}
        arches = _listed(arches)
        held = {
            key: _document(key, entry, texts.get(key, []), arches)._held
            for key, entry in (entries or {}).items()
        }
        contents = rocke._native.write_bundle(held, _listed(calls), arches, texts, candidates)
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


def _document(
    key: str, entry: Any, problems: list[str], arches: list[str]
) -> FinishedKernel | Recipe:
    if isinstance(entry, (FinishedKernel, Recipe)):
        return entry
    if isinstance(entry, rocke.lang.Kernel):
        return Recipe.of(
            entry, **(_forms(entry, problems[0], arches[0]) if problems and arches else {})
        )
    raise TypeError(
        f"entry {key!r} must be a Recipe or FinishedKernel, or a rocke.lang kernel, not {entry!r}."
    )


def _forms(kernel: "Kernel[Any]", problem: str, arch: str) -> dict[str, Any]:
    """Those of the problem's tensors, since a kernel may not build for the default ones."""
    op = kernel.operation
    ports = {port.name for port in op.ports}
    specs = (spec for _, spec in op.plan(problem, arch, None, "").specs)
    pairs = (word.split("=", 1) for spec in specs for word in spec.split())
    return {name: ":".join(form.split(":")[:3]) for name, form in pairs if name in ports}


def _problem_texts(problems: Any) -> list[str]:
    several = problems if not isinstance(problems, (str, rocke._native.Plan)) else [problems]
    return [
        each.call.partition(" ")[2] if isinstance(each, rocke._native.Plan) else each
        for each in several
    ]


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
