"""Defining ops of torch.library, and choosing how a call reaches its kernel."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rocke import devices
from rocke._native import Device

_PLAIN = (Tensor, torch.nn.Parameter)
_libraries: list[torch.library.Library] = []  # an op lasts as long as its library
_host_device: Device | None = None


@contextmanager
def host_device(device: str | Device | None) -> Iterator[None]:
    """Within this, in every thread, CPU tensors run on `device`, such as "emu:gfx942"."""
    global _host_device
    before, _host_device = _host_device, None if device is None else devices.device(device)
    try:
        yield
    finally:
        _host_device = before


def device_for(tensor: Tensor) -> Device | None:
    """The `device=` of an op on this tensor."""
    return _host_device if _host_device is not None and tensor.is_cpu else None


def define(
    schema: str,
    run: Callable[..., Any],
    shapes: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    save: Callable[..., None] | None = None,
    check: Callable[..., None] | None = None,
) -> Any:
    """Defines "namespace::name(arguments) -> results". With no `backward`, asking for one fails.

    `check` is given each call's arguments before PyTorch turns tensors among them into numbers.
    """
    name = schema.partition("(")[0]
    namespace, _, short = name.partition("::")

    def refuse(ctx: Any, *grads: Tensor) -> None:
        raise NotImplementedError(f"{name} has no gradient. Detach its inputs or its results.")

    def run_unrecorded(*args: Any) -> Any:
        if forward_ad._current_level >= 0:
            refuse_tangents(args)
        recording = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # torch.no_grad takes several times as long
        try:
            return run(*args)
        finally:
            torch._C._set_grad_enabled(recording)

    library = torch.library.Library(namespace, "FRAGMENT")
    # The kernels take any strides, but are chosen for those that eager mode would give them.
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)
    library.define(schema.partition("::")[2], tags=tags)
    packet = getattr(getattr(torch.ops, namespace), short)
    op = packet.default
    if check is not None:
        packet._op, op._op = _checking(packet._op, check), _checking(op._op, check)
    library.impl(short, run_unrecorded, "CompositeExplicitAutograd")
    torch.library.register_fake(name, shapes, lib=library)
    if not op._schema.is_mutable:
        torch.library.register_autograd(name, backward or refuse, setup_context=save, lib=library)
    _libraries.append(library)
    return op


def _checking(call: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    @wraps(call)
    def checked(*args: Any, **keywords: Any) -> Any:
        check(*args, **keywords)
        return call(*args, **keywords)

    return checked


def unobserved(*tensors: Tensor | None) -> bool:
    """Whether nothing records, traces or transforms a call on these, of which the first is given.

    Such a call may skip PyTorch's dispatcher, which costs more host time than the op itself.
    """
    if torch.compiler.is_compiling():
        return False
    if forward_ad._current_level >= 0:
        refuse_tangents(tensors)
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return not (
        tensors[0] is None
        or tensors[0].is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.profiler._is_profiler_enabled
    )


def refuse_tangents(values: Iterable[object]) -> None:
    """torch.library would drop them without a word."""
    if any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in values):
        raise NotImplementedError("rocke's ops have no forward-mode derivatives. Use reverse mode.")


def check_constant(name: str, value: object) -> None:
    """An option is read as a number, which would drop its gradient without a word."""
    if not isinstance(value, Tensor):
        return
    refuse_tangents([value])
    if value.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            f"rocke's ops have no gradient for {name}. Detach it, or apply it with PyTorch's ops."
        )


def autocasting(tensor: Tensor) -> bool:
    return bool(
        torch._C._is_any_autocast_enabled()
        and not tensor.is_meta
        and torch.is_autocast_enabled(tensor.device.type)
    )


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a product in the type that torch.autocast asks for, if it is on."""
    if not autocasting(tensors[0]):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    eligible = (torch.float16, torch.bfloat16, torch.float32)
    return tuple(t.to(dtype) if t is not None and t.dtype in eligible else t for t in tensors)
