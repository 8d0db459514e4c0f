"""The errors opkiln raises. Each names what it received and what is accepted."""

import difflib
from collections.abc import Iterable


class OpkilnError(RuntimeError):
    """The base of every error that opkiln raises."""


class DimensionError(OpkilnError, IndexError):
    """A dimension that the tensor does not have."""


class NoKernelError(OpkilnError):
    """The arguments are valid, but the kernel asked for does not cover them."""


class CompileError(OpkilnError):
    """A compiler refused a source file. The message holds its log."""


class MachineError(OpkilnError):
    """The machine lacks room or a tool, which is no fault of the user's code."""


class OutOfBoundsError(OpkilnError):
    """A kernel in Triton's interpreter reached past a buffer. `access` says where."""

    def __init__(self, access: str) -> None:
        super().__init__(f"out-of-bounds: {access}")
        self.access = access


class MissingPackageError(OpkilnError, ImportError):
    """Something needs a package that comes with one of our extras."""

    def __init__(self, user: str, package: str, extra: str) -> None:
        super().__init__(f"{user} needs the package {package}, which the extra `{extra}` brings")


def unknown_name(kind: str, name: object, known: Iterable[str], where: str = "") -> OpkilnError:
    """Make the error for a misspelt name, which lists the known ones and suggests the closest."""
    choices = list(dict.fromkeys(known))
    lowered = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(name).lower(), lowered, n=1)
    hint = f" (did you mean {lowered[close[0]]!r}?)" if close else ""
    prefix = f"{where}: " if where else ""
    return OpkilnError(f"{prefix}unknown {kind} {name!r}{hint}; choose from {', '.join(choices)}")
