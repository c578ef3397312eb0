"""What the probes share. A probe runs a model's own code on a few numbers, to see what it is."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Random = Callable[..., Tensor]


@contextmanager
def probing() -> Iterator[Random]:
    """Gives seeded normal numbers of a shape, in float32 on the host, whatever the user has set."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        yield lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32)


def attempt(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """The result, or None. Whatever cannot run on a probe's input is not what the probe seeks."""
    try:
        return function(*args, **keywords)
    except Exception:
        return None


def agrees(given: Any, wanted: Tensor) -> bool:
    """Within the rounding of a few float32 sums."""
    if not isinstance(given, Tensor) or given.shape != wanted.shape:
        return False
    return bool((given - wanted).abs().max() <= 1e-4 * wanted.abs().max())


def undecorated(function: Any, stop: Callable[[Any], bool] | None = None) -> Any:
    """The function as it was written. The `kernels` package makes a module of one."""
    if isinstance(function, nn.Module):
        cells = type(function).forward.__closure__ or ()
        held = (cell.cell_contents for cell in cells)
        function = next(filter(inspect.isfunction, held), function)
    return inspect.unwrap(function, stop=stop)


def for_probing(function: Any) -> Any:
    """Without the libraries' decorators, which choose a kernel. A user's may change the result."""

    def is_users(wrapper: Any) -> bool:
        package = getattr(wrapper, "__globals__", {}).get("__name__", "").partition(".")[0]
        return package not in ("transformers", "kernels", "torch")

    return undecorated(function, is_users)


def methods_naming(kind: type, names: frozenset[str]) -> dict[str, Any]:
    """The methods of a class whose code has any of these global names."""
    members = {key: each for base in reversed(kind.__mro__) for key, each in vars(base).items()}
    return {
        key: each
        for key, each in members.items()
        if inspect.isfunction(each) and key != "__init__" and mentions(each, names)
    }


def mentions(function: Any, names: frozenset[str]) -> bool:
    code = getattr(undecorated(function), "__code__", None)
    return code is not None and not names.isdisjoint(code.co_names)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
