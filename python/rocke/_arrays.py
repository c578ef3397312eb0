"""The caller's arrays as the engine sees them, and the device and stream that an op runs on."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from rocke import _native, devices
from rocke._native import Device, Tensor

# NumPy's arrays, or any object with __dlpack__.
Array = Any

_DLPACK_VERSION = (1, 1)
_ADVICE = "use torch.no_grad() or .detach()"


def dtype_name(dtype: Any) -> str:
    """The engine's name ("f16", "bf16") for a string, or a NumPy, ml_dtypes or PyTorch type."""
    try:
        return _dtype_name(dtype)
    except TypeError:
        raise TypeError(f"{dtype!r} is not an element type that rocke has.") from None


@cache
def _dtype_name(dtype: Any) -> str:
    if isinstance(dtype, str):
        return _native.dtype_names(dtype)[0]
    if type(dtype).__module__ == "torch":
        spelling = str(dtype).removeprefix("torch.")
    elif isinstance(dtype, (np.dtype, type)):
        spelling = np.dtype(dtype).name
    else:
        raise TypeError
    try:
        return _native.dtype_names(spelling)[0]
    except ValueError:
        raise TypeError from None


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy or ml_dtypes type with this name, in any usual spelling."""
    spelling = _native.dtype_names(name)[1]
    return np.dtype(getattr(ml_dtypes, spelling, spelling))


@cache
def torch_dtype(dtype: Any) -> Any:
    """PyTorch's type for any that `dtype_name` takes."""
    spelling = _native.dtype_names(dtype_name(dtype))[1]
    if (found := getattr(sys.modules["torch"], spelling, None)) is None:
        raise TypeError(f"PyTorch has no type {spelling}.")
    return found


def placeholder(shape: Sequence[int], dtype: str, by_columns: bool = False) -> Tensor:
    """A dense tensor with no memory, for choosing and compiling kernels."""
    axes = list(range(len(shape)))
    if by_columns:
        axes[-2:] = axes[-1], axes[-2]
    strides, step = [0] * len(shape), numpy_dtype(dtype).itemsize
    for axis in reversed(axes):
        strides[axis], step = step, step * max(shape[axis], 1)
    if step >= 2**56:
        raise ValueError(f"a tensor of shape {tuple(shape)} is larger than any memory.")
    return Tensor.from_host(shape, 0, dtype, shape, strides, False)


class _Framework:
    """How to read and make one library's arrays. This base needs only DLPack."""

    def __init__(self, name: str) -> None:
        self.name = name

    def view(self, array: Array, name: str) -> Tensor:
        # With no stream named, the producer orders its work before the default stream's.
        return self._export(array)

    def stream(self, gpu: str) -> int:
        return 0

    def check_not_recording(self) -> None:
        """Raises if the framework is recording its own ops, to replay them without rocke's."""

    def check_writable(self, array: Array) -> None:
        """Raises ValueError if the framework could not account for a write to the array."""

    def mark_written(self, array: Array) -> None:
        """Tells the framework that the array's values change."""

    def mark_launched(self, array: Array) -> None:
        """Tells it that the array goes to a binary, whose writes are not known."""

    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Array:
        spelling = _native.dtype_names(dtype)[1]
        if hasattr(like, "__array_namespace__"):
            library = like.__array_namespace__()
            if hasattr(library, spelling):
                kind = getattr(library, spelling)
                return library.empty(tuple(shape), dtype=kind, device=like.device)
        elif self.view(like, "").gpu is None:
            return np.empty(shape, numpy_dtype(dtype))
        raise TypeError(f"rocke cannot make a {spelling} array with {self.name}. Pass out=.")

    @staticmethod
    def _export(array: Array, **options: int) -> Tensor:
        try:
            capsule = array.__dlpack__(max_version=_DLPACK_VERSION, **options)
        except TypeError:  # a producer from before DLPack 1.0
            capsule = array.__dlpack__(**options)
        return Tensor.from_capsule(capsule)


class _NumPy(_Framework):
    """Read through the array interface, since DLPack leaves out ml_dtypes' types."""

    def view(self, array: Array, name: str) -> Tensor:
        if not array.dtype.isnative:
            raise ValueError("its bytes are swapped; use .astype(x.dtype.newbyteorder('='))")
        address, read_only = array.__array_interface__["data"]
        dtype = dtype_name(array.dtype)
        return Tensor.from_host(array, address, dtype, array.shape, array.strides, not read_only)

    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Array:
        return np.empty(shape, numpy_dtype(dtype))


class _Torch(_Framework):
    def __init__(self) -> None:
        super().__init__("torch")
        self._torch = torch = sys.modules["torch"]
        self._exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", False)
        _native.enable_torch_fast_path(torch, self._exchange)

    def view(self, array: Array, name: str) -> Tensor:
        if array.requires_grad:
            check_gradient(array, "it" if name == "out" else name, written=name == "out")
            array = array.detach()
        if self._has_tangent(array):
            raise ValueError("it has a forward-mode tangent, which would be lost; use .detach()")
        if array.is_neg():
            raise ValueError("it is a lazily negated view; use .resolve_neg()")
        return Tensor.from_exchange(array, self._exchange) or Tensor.from_capsule(
            self._torch.utils.dlpack.to_dlpack(array)
        )

    def _has_tangent(self, array: Array) -> bool:
        forward = self._torch.autograd.forward_ad
        return forward._current_level >= 0 and forward.unpack_dual(array).tangent is not None

    def check_writable(self, array: Array) -> None:
        check_gradient(array, "it", written=True)

    def mark_written(self, array: Array) -> None:
        self._torch.autograd.graph.increment_version(array)

    def mark_launched(self, array: Array) -> None:
        # An autograd.Function states its own writes, and launches on tensors that others saved.
        torch = self._torch
        in_forward = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if not in_forward and torch._C._current_graph_task_id() == -1:
            self.mark_written(array)

    def check_not_recording(self) -> None:
        torch = self._torch
        proxy = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        if proxy is not None or torch._C._is_tracing():
            raise RuntimeError(
                "PyTorch is recording a trace, which would leave this kernel out. Use the ops of "
                "rocke.torch, or make one with rocke.torch.register_kernel."
            )

    def stream(self, gpu: str) -> int:
        # Ten times as fast as the public call, which makes a Stream object.
        return int(self._torch._C._cuda_getCurrentRawStream(_index(gpu)))

    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Array:
        return like.new_empty(shape, dtype=torch_dtype(dtype))


class _CuPy(_Framework):
    def view(self, array: Array, name: str) -> Tensor:
        return self._export(array, stream=-1)  # no ordering: the op runs on CuPy's own stream

    def stream(self, gpu: str) -> int:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(_index(gpu)):
            return int(cuda.get_current_stream().ptr)

    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Array:
        with like.device:
            return sys.modules["cupy"].empty(shape, numpy_dtype(dtype))


class _Uploaded(_Framework):
    """What Device.upload returns."""

    def view(self, array: Tensor, name: str) -> Tensor:
        return array

    def stream(self, gpu: str) -> int:
        return current_stream(gpu)


_NUMPY = _NumPy("numpy")


@cache
def _index(gpu: str) -> int:
    return int(gpu.partition(":")[2])


@cache
def _library(name: str) -> _Framework:
    return _Torch() if name == "torch" else (_CuPy if name == "cupy" else _Framework)(name)


@cache
def _framework(kind: type) -> _Framework:
    if kind is Tensor:
        return _Uploaded("rocke")
    if issubclass(kind, np.ndarray):
        if any(base.__name__ == "MaskedArray" for base in kind.__mro__):
            raise TypeError("it is a masked array, and the mask would be lost; use .filled()")
        return _NUMPY
    if not hasattr(kind, "__dlpack__"):
        raise TypeError(f"its type, {kind.__name__}, is not a NumPy array and has no __dlpack__")
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    return _library(next((p for p in packages if p in ("torch", "cupy")), packages[0]))


def _read(array: Array, name: str) -> tuple[_Framework, Tensor]:
    try:
        framework = _framework(type(array))  # type: ignore[arg-type]
        return framework, framework.view(array, name)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        reason = str(error).partition("\n")[0].rstrip(".")
        raise kind(f"cannot use {name}: {reason}.") from None


def as_tensor(array: Array, name: str) -> Tensor:
    """A view of `array`. `name` appears in errors."""
    return _read(array, name)[1]


def check_gradient(tensor: Array, name: str, written: bool) -> None:
    """Warns of a PyTorch tensor's gradient, which would be lost, or refuses to write to it."""
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        if written:
            raise ValueError(f"{name} requires a gradient, which rocke does not record; {_ADVICE}")
        devices.warn(f"{name} requires a gradient, but rocke's result will have none; {_ADVICE}.")


def as_number(tensor: Array, name: str) -> float:
    """The value of a PyTorch tensor that is given for an option."""
    check_gradient(tensor, name, written=False)
    return float(tensor.detach())


def current_stream(device: str) -> int:
    """PyTorch's current stream on that GPU if it has started one, else the default stream."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    if not device.startswith("hip" if torch.version.hip else "cuda"):
        return 0
    return _library("torch").stream(device)


def kernel_arguments(args: Any) -> list[Tensor | bytes | None]:
    """The arguments of a plain launch: views, the bytes of values, and null pointers.

    Each array counts as written.
    """
    if isinstance(args, dict):
        return [_kernel_argument(value, f"the argument at byte {at}") for at, value in args.items()]
    if not isinstance(args, (list, tuple)):
        raise TypeError(f"args is a list of the kernel's arguments, not a {type(args).__name__}.")
    return [_kernel_argument(value, f"argument {i}") for i, value in enumerate(args)]


def indirect_arrays(arrays: Any) -> list[Tensor]:
    """The arrays that a plain launch reaches by addresses of its own. Each counts as written."""
    if not isinstance(arrays, (list, tuple)):
        raise TypeError(f"indirect is a list of arrays, not a {type(arrays).__name__}.")
    return [_launched(value, f"indirect array {i}") for i, value in enumerate(arrays)]


def _kernel_argument(value: Any, name: str) -> Tensor | bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, np.generic):
        return np.asarray(value).tobytes()
    if isinstance(value, (int, float)):
        sized = "np.float32" if isinstance(value, float) else "np.int32"
        raise TypeError(f"{name} is a Python number, which has no size. Pass {sized}({value}).")
    return _launched(value, name)


def _launched(value: Any, name: str) -> Tensor:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and value.dtype.kind in "Vc":
        # A kernel sees only the address, so records and complex numbers pass as their bytes.
        value = value[..., None].view(np.uint8)
    framework, tensor = _read(value, name)
    framework.check_not_recording()
    framework.mark_launched(value)
    return tensor


def gpu_of(args: Sequence[Any]) -> str | None:
    """The GPU of the first of a launch's arguments that is on one."""
    for i, value in enumerate(args):
        on_host = value is None or isinstance(value, (bytes, np.generic, np.ndarray))
        if not on_host and (gpu := as_tensor(value, f"argument {i}").gpu):
            return gpu
    return None


class Call:
    """One call of an op: its arrays, and the device and stream that it runs on.

    Arrays on a GPU run there, on their framework's current stream. Host arrays go to `device`,
    else to the default device. An array given as None is an option left out.
    """

    __slots__ = ("_framework", "_device", "_like", "stream", "tensors")

    def __init__(self, device: str | Device | None, /, **arrays: Array | None) -> None:
        tensors: dict[str, Tensor] = {}
        first, gpu = "", None
        self._framework: _Framework = _NUMPY
        self._like: Array = None
        for name, array in arrays.items():
            if array is None:
                continue
            framework, tensor = _read(array, name)
            tensors[name] = tensor
            if not first:
                first, gpu, self._framework, self._like = name, tensor.gpu, framework, array
            elif tensor.gpu != gpu:
                raise ValueError(
                    f"{first} is on {gpu or 'the host'}, but {name} is on "
                    f"{tensor.gpu or 'the host'}. Put them on one device."
                )
            elif framework is not self._framework:
                raise TypeError(
                    f"{first} is from {self._framework.name}, but {name} is from "
                    f"{framework.name}. Pass arrays of one kind."
                )
        self.tensors = tensors
        self._device = gpu if device is None else device
        self.stream = 0
        if gpu is not None:
            if device is not None and self.device.name != gpu:
                raise ValueError(
                    f"{first} is on {gpu}, but device= is {self.device.name}. "
                    "Move the arrays, or leave out device=."
                )
            self.stream = self._framework.stream(gpu)

    @property
    def device(self) -> Device:
        return devices.device(self._device)

    def run(self, launch: Callable[[], None], written: Mapping[str, Array]) -> None:
        """Launches, and tells the framework which of the caller's arrays have changed."""
        self._framework.check_not_recording()
        for name, array in written.items():
            try:
                self._framework.check_writable(array)
            except ValueError as error:
                raise ValueError(f"cannot write to {name}: {error}.") from None
        try:
            launch()
        except (TypeError, ValueError):  # a refusal comes before any write, and a fault may not
            written = {}
            raise
        finally:
            for array in written.values():
                self._framework.mark_written(array)

    def empty(self, shape: Sequence[int], dtype: str) -> tuple[Array, Tensor]:
        """A new array of the inputs' kind, where they live, and its view."""
        array = self._framework.empty(self._like, shape, dtype)
        return array, self._framework.view(array, "the result")

    def workspace(self, size: int) -> Tensor | None:
        """Scratch bytes from the framework's allocator, which knows its streams and graphs."""
        on_gpu = next(iter(self.tensors.values())).gpu is not None
        if on_gpu and isinstance(self._framework, (_Torch, _CuPy)):
            return self.empty((size,), "u8")[1]
        return None
