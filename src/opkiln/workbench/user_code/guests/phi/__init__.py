"""Make a guest of kernels for Paddle's PHI, built against the installed Paddle.

Loading a kernel takes Paddle's own of that name out of its registry for the whole process, which
is one more reason why the commands do it in a child.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opkiln.core.contract import Operator
from opkiln.core.errors import CompileError, NoKernelError, OpkilnError
from opkiln.core.host_compiler import load_library
from opkiln.core.sources import code_lines
from opkiln.workbench.user_code.guests.guest import Guest
from opkiln.workbench.user_code.guests.phi import build
from opkiln.workbench.user_code.guests.phi.calling import Bound, as_operator
from opkiln.workbench.user_code.guests.phi.kernels import Kernel
from opkiln.workbench.user_code.guests.phi.matching import Prototype, match_forward, match_gradient
from opkiln.workbench.user_code.guests.phi.sources import SourceFile, parameter_names, source_files
from opkiln.workbench.user_code.loading.library import plain_name

_MOST_NAMED = 5


def attach(op: Operator, path: Path, include_dirs: Sequence[Path] = ()) -> Guest:
    names, files = {op.base, f"{op.base}_grad"}, source_files(path)
    if not any(op.base in file.registers for file in files):
        raise OpkilnError(f"no file of {path} has PD_REGISTER_KERNEL({op.base}, ...)")
    build.paddle_home()
    # A file that registers nothing is built too, since it may define what the others call.
    used = [file for file in files if file.registers & names or not file.registers]
    guest = _on_cpu(op, path.absolute().name, [f for f in used if not f.is_cuda], include_dirs)
    skipped = [file for file in files if file not in used or file.is_cuda]
    return replace(guest, notes=(*guest.notes, *_not_checked(skipped)))


def paddles_own(op: Operator) -> list[Callable[..., Any]]:
    """Return Paddle's own kernel of this name, called as the user's is, or an empty list."""
    kernel = _original(op.base)
    try:
        match = match_forward(op, Prototype.of(kernel, ()))
    except OpkilnError:  # Paddle has no such kernel, or one that takes other arguments.
        return []
    return [as_operator(op, Bound(kernel, match), None)]


@functools.cache
def _original(name: str) -> Kernel:
    return Kernel(name)


def _on_cpu(
    op: Operator, name: str, files: Sequence[SourceFile], include_dirs: Sequence[Path]
) -> Guest:
    texts = [build.preprocess(file.program, include_dirs) for file in files]
    image = build.build_library(texts)
    _original(op.base), _original(f"{op.base}_grad")
    _load(load_library, image)
    return _guest(op, name, files, texts, Kernel(op.base), Kernel(f"{op.base}_grad"))


def _load(load: Callable[[bytes], object], image: bytes) -> None:
    try:
        load(image)
    except OpkilnError as error:
        if not (missing := re.search(r"undefined symbol: (\w+)", str(error))):
            raise
        raise CompileError(
            f"error: the kernels call {plain_name(missing[1])}, which neither these files nor the "
            f"installed Paddle define for those types ({missing[1]})"
        ) from None


def _guest(
    op: Operator,
    name: str,
    files: Sequence[SourceFile],
    texts: Sequence[str],
    kernel: Kernel,
    gradient: Kernel,
) -> Guest:
    if not (dtypes := tuple(each for each in op.dtypes if each in kernel.dtypes)):
        raise OpkilnError(f"{name} registers no kernel of {op.base} for a dtype that it takes")
    prototype = Prototype.of(kernel, parameter_names(kernel.name, texts))
    forward, backward = Bound(kernel, match_forward(op, prototype)), None
    notes = [f"{name}: the contract lacks {each}" for each in forward.match.assumed]
    if gradient.dtypes and op.gradient:
        own = Prototype.of(gradient, parameter_names(gradient.name, texts))
        backward = Bound(gradient, match_gradient(op, own, prototype, forward.match))
    elif gradient.dtypes:
        notes.append(f"{name}: {gradient.name} was not checked, since the contract has no gradient")
    return Guest(
        name,
        "phi",
        as_operator(op, forward, backward),
        dtypes,
        has_gradient=bool(backward),
        lines=code_lines([file.program.path for file in files]),
        small_integers=True,
        notes=tuple(notes),
        standard=as_operator(
            op, _in_paddle(kernel, forward), backward and _in_paddle(gradient, backward)
        ),
    )


def _in_paddle(kernel: Kernel, bound: Bound) -> Bound:
    """Return Paddle's own kernel, to be called as the user's is, if it takes the same arguments."""
    original = _original(kernel.name)

    def refuse(*arguments: Any) -> Any:
        raise NoKernelError(f"Paddle has no {kernel.name} with these arguments")

    return replace(bound, run=original if original.kinds == kernel.kinds else refuse)


def _not_checked(files: Sequence[SourceFile]) -> list[str]:
    named = ", ".join(str(file.program.path) for file in files[:_MOST_NAMED])
    more = f" and {len(files) - _MOST_NAMED} more" if len(files) > _MOST_NAMED else ""
    return [f"not checked: {named}{more}"] if files else []
