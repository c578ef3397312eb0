"""The exceptions that rocke raises besides ValueError and TypeError."""


class Error(RuntimeError):
    """The base of rocke's own exceptions."""


class DeviceError(Error):
    """A driver or GPU is missing, unusable or reported a failure."""


class CompileError(Error, ValueError):
    """The compiler, assembler or linker refused its input."""
