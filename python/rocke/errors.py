"""The exceptions that rocke raises besides ValueError and TypeError, and a warning."""


class Error(RuntimeError):
    """The base of rocke's own exceptions."""


class DeviceError(Error):
    """A driver or GPU is missing, unusable or reported a failure."""


class SpillWarning(RuntimeWarning):
    """A user's kernel needs more registers than it has, and keeps the rest in scratch memory."""


class CompileError(Error, ValueError):
    """The compiler, assembler or linker refused its input."""
