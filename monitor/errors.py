"""Errors that a user can act on, sorted by what happens next."""

import errno
from importlib import import_module
from os import PathLike
from types import ModuleType

_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class UserError(Exception):
    """Trouble whose message says all that is needed. Commands print it and exit with 2."""

    def lines(self) -> list[str]:
        return [str(self)]


class ServiceUnavailable(UserError):
    """A service that we need is stopped, locked, full or out of reach. The daemon waits and tries again."""


class OutOfResources(ServiceUnavailable):
    """This process lacks descriptors, memory or child processes. That is no fault of the file that it was reading."""


class BucketUnavailable(ServiceUnavailable):
    """A bucket is out of reach or missing, or refuses our credentials. None of its checkpoints is at fault."""


class AccessDenied(BucketUnavailable):
    """The credentials are accepted, and may not list this prefix."""


class CheckpointError(UserError):
    """A checkpoint cannot be read. `status` is what the history records for it."""

    status = "unreadable"

    def __init__(self, path: str | PathLike[str], cause: str, remedy: str) -> None:
        super().__init__(str(path), cause, remedy)
        self.path, self.cause, self.remedy = str(path), cause, remedy

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}; {self.remedy}."


class Missing(CheckpointError):
    """Nothing is at the path."""

    status = "missed"


class Unreadable(CheckpointError):
    """The system refuses the file; another mode or a working disk may cure it."""


class Corrupt(CheckpointError):
    """The structure is invalid. A write in progress looks the same, so the daemon waits before it says so."""

    status = "corrupt"


class Changed(Corrupt):
    """The file changed while we read it."""

    def __init__(
        self,
        path: str | PathLike[str],
        cause: str = "the file changed while it was being read",
        remedy: str = "try again when its writer has finished",
    ) -> None:
        super().__init__(path, cause, remedy)


class Unsupported(CheckpointError):
    """The file is whole but we do not read its kind, or it is past a limit; waiting will not help."""

    status = "unsupported"


class NotWeights(Unsupported):
    """A sound file that holds something else, such as optimizer state. The daemon skips it quietly."""


def raise_if_out_of_resources(error: OSError) -> None:
    if error.errno in _OUT_OF_RESOURCES:
        raise OutOfResources(f"out of resources ({error.strerror}); raise the limits on open files and memory.")


def from_os_error(path: str | PathLike[str], error: OSError) -> CheckpointError:
    """Say what the system's error means for a checkpoint. Raises OutOfResources where the file is not at fault."""
    raise_if_out_of_resources(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Missing(path, "no such file or folder", "check the path")
    if isinstance(error, PermissionError):
        return Unreadable(path, "permission denied", "let this user read it (safetensors saves with mode 0600)")
    return Unreadable(path, (error.strerror or str(error)).lower(), "check the file and its file system")


def install_hint(extra: str) -> str:
    return f'run `pip install ".[{extra}]"` in the checkpoint-monitor checkout'


def import_extra(module: str, extra: str, needed_for: str | PathLike[str]) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Unsupported(needed_for, f"the `{extra}` extra is not installed", install_hint(extra)) from error
