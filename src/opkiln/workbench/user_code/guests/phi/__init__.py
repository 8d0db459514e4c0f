"""Make a guest of kernels for Paddle's PHI, built against the installed Paddle.

Loading a kernel takes Paddle's own of that name out of its registry for the whole process, which
is one more reason why the commands do it in a child.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opkiln.core.contract import Operator
from opkiln.core.errors import CompileError, NoKernelError, OpkilnError
from opkiln.core.host_compiler import load_library
from opkiln.core.sources import code_lines
from opkiln.workbench.user_code.guests.guest import Guest
from opkiln.workbench.user_code.guests.phi import build, gpu
from opkiln.workbench.user_code.guests.phi.calling import Bound, as_operator
from opkiln.workbench.user_code.guests.phi.kernels import Kernel
from opkiln.workbench.user_code.guests.phi.matching import Prototype, match_forward, match_gradient
from opkiln.workbench.user_code.guests.phi.sources import SourceFile, parameter_names, source_files
from opkiln.workbench.user_code.loading.library import plain_name, undefined_symbol

_MOST_NAMED = 5


def attach(op: Operator, path: Path, include_dirs: Sequence[Path] = ()) -> Guest:
    """Return the CPU's kernels, with the GPU's as a sibling; or the GPU's, if they are all."""
    files, name = source_files(path), path.absolute().name
    # A file that registers nothing is built too, since it may define what the others call.
    used = [f for f in files if f.registers & {op.base, f"{op.base}_grad"} or not f.registers]
    for_cpu = [file for file in used if not file.is_cuda]
    for_gpu = [file for file in used if file.is_cuda or file.names_the_gpu]
    if not any(op.base in file.registers for file in used):
        raise OpkilnError(f"no file of {path} has PD_REGISTER_KERNEL({op.base}, ...)")
    build.paddle_home()
    on_gpu = functools.partial(_on_gpu, op, f"{name} (GPU)", for_gpu, include_dirs)
    if any(op.base in file.registers for file in for_cpu):
        guest = replace(
            _on_cpu(op, name, for_cpu, include_dirs), sibling=on_gpu if for_gpu else None
        )
    else:
        guest, used = on_gpu(), for_gpu
    guest.notes.extend(_not_checked([file for file in files if file not in used]))
    return guest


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
    return _guest(op, name, files, texts, Kernel(op.base), Kernel(f"{op.base}_grad"), {})


def _on_gpu(
    op: Operator, name: str, files: Sequence[SourceFile], include_dirs: Sequence[Path]
) -> Guest:
    """A file that does not build makes a guest that fails, beside the CPU's, which may pass."""
    names, kernels, runs = (op.base, f"{op.base}_grad"), {}, {}
    idle = f"{name} launched no kernel: its work ran as host code, which was not checked as a GPU's"

    def on_launch() -> None:
        if idle in guest.notes:
            guest.notes.remove(idle)

    for each in names:
        _original(each), Kernel(each, on_gpu=True)
    try:
        for file in files:
            _load(gpu.load, image := gpu.build_library(file.program, include_dirs))
            for each in file.registers.intersection(names):
                kernels[each] = Kernel(each, on_gpu=True)
                runs[each] = gpu.simulated(kernels[each], image, on_launch)
        if op.base not in kernels:
            raise CompileError(f"error: no file registers {op.base} for the GPU")
    except CompileError as error:
        return Guest(name, "phi", functools.partial(_raise, error), op.dtypes[:1])
    gradient = kernels.get(names[1]) or Kernel(names[1], on_gpu=True)
    texts = [gpu.preprocess(file.program, include_dirs) for file in files]
    guest = _guest(op, name, files, texts, kernels[op.base], gradient, runs)
    guest.notes.append(idle)
    return replace(guest, simulated=True)


def _raise(error: OpkilnError, *arguments: Any) -> Any:
    raise error


def _load(load: Callable[[bytes], object], image: bytes) -> None:
    try:
        load(image)
    except OpkilnError as error:
        if not (missing := undefined_symbol(error)):
            raise
        raise CompileError(
            f"error: the kernels call {plain_name(missing)}, which neither these files nor the "
            f"installed Paddle define for those types ({missing})"
        ) from None


def _guest(
    op: Operator,
    name: str,
    files: Sequence[SourceFile],
    texts: Sequence[str],
    kernel: Kernel,
    gradient: Kernel,
    runs: Mapping[str, Callable[..., Any]],
) -> Guest:
    """`runs` has what to call in place of a kernel, under its name."""
    if not (dtypes := tuple(each for each in op.dtypes if each in kernel.dtypes)):
        raise OpkilnError(f"{name} registers no kernel of {op.base} for a dtype that it takes")
    prototype = Prototype.of(kernel, parameter_names(kernel.name, texts))
    forward, backward = Bound(runs.get(kernel.name, kernel), match_forward(op, prototype)), None
    notes = [f"{name}: the contract lacks {each}" for each in forward.match.assumed]
    if gradient.dtypes and op.gradient:
        own = Prototype.of(gradient, parameter_names(gradient.name, texts))
        backward = Bound(
            runs.get(gradient.name, gradient), match_gradient(op, own, prototype, forward.match)
        )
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
        notes=notes,
        standard=as_operator(
            op, _in_paddle(kernel, forward), backward and _in_paddle(gradient, backward)
        ),
    )


def _in_paddle(kernel: Kernel, bound: Bound) -> Bound:
    """Return Paddle's own kernel, to be called as the user's is, if it takes the same arguments."""
    original = _original(kernel.name)
    refuse = functools.partial(_raise, NoKernelError(f"Paddle has no such {kernel.name}"))
    return replace(bound, run=original if original.kinds == kernel.kinds else refuse)


def _not_checked(files: Sequence[SourceFile]) -> list[str]:
    named = ", ".join(str(file.program.path) for file in files[:_MOST_NAMED])
    more = f" and {len(files) - _MOST_NAMED} more" if len(files) > _MOST_NAMED else ""
    return [f"not checked: {named}{more}"] if files else []
