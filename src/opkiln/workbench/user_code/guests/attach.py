"""Make a guest from `--with FILE[:FUNCTION]`, or from a Python callable."""

import ast
import contextlib
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from opkiln.core.contract import Operator
from opkiln.core.errors import CompileError, OpkilnError, unknown_name
from opkiln.core.samples import Samples
from opkiln.core.signature import Arguments, as_tuple
from opkiln.core.sources import code_lines
from opkiln.sim.staging import read_source
from opkiln.workbench.support.cards import chosen_arch
from opkiln.workbench.support.workloads import shapes_of, workloads
from opkiln.workbench.user_code.gpu import simulate_gpu
from opkiln.workbench.user_code.gpu.torch_device import for_host_tensors
from opkiln.workbench.user_code.guests.guest import Guest, GuestParameter, adapted
from opkiln.workbench.user_code.loading import load, python
from opkiln.workbench.user_code.loading.extension import ExtensionFunction
from opkiln.workbench.user_code.loading.functions import CFunction
from opkiln.workbench.user_code.scripts import import_file, line_of
from opkiln.workbench.verify import oracle


def parse(text: str) -> tuple[list[Path], str | None]:
    """Split `A,B:FUNCTION` into paths and a name, unless a file has that very name."""
    files, _, name = text.rpartition(":")
    if Path(text).exists() or not name.isidentifier() or not files:
        files, name = text, ""
    paths = [Path(files)] if Path(files).exists() else list(map(Path, files.split(",")))
    return paths, name or None


def is_phi(paths: Sequence[Path]) -> bool:
    """Tell whether these paths are kernels for Paddle's PHI: a folder, or one file."""
    first, suffix = paths[0], paths[0].suffix.lower() if len(paths) == 1 else ""
    if suffix == ".cu" and first.is_file():
        return "PD_REGISTER_" in read_source(first)
    return first.is_dir() or suffix in (".cc", ".cpp")


def attach(
    op: Operator,
    what: str | Callable[..., Any],
    device: torch.device,
    include_dirs: Sequence[Path] = (),
) -> Guest:
    if callable(what):
        return _guest(op, what, getattr(what, "__name__", repr(what)), device)
    paths, name = parse(what)
    if is_phi(paths):
        from opkiln.workbench.user_code.guests import phi

        return phi.attach(op, paths[0], include_dirs)
    if paths[0].suffix.lower() == ".py":
        return _from_python(op, paths[0], name, device)
    functions = load(*paths, include_dirs=include_dirs)._functions
    hosts = {
        n: f
        for n, f in functions.items()
        if not isinstance(f, CFunction) or f.function.kind == "host"
    }
    if name in functions and name not in hosts:
        raise OpkilnError(f"{name} is a kernel; name the host function that launches it")
    name = _chosen(op, paths[0], name, list(hosts))
    return _guest(op, hosts[name], f"{paths[0].name}:{name}", device, code_lines(paths))


def _chosen(op: Operator, path: Path, name: str | None, defined: Sequence[str]) -> str:
    """Pick the function: the one named, the operator's namesake, `solve`, or the only one."""
    if name and name not in defined:
        raise unknown_name("function", name, defined or ["(there is none)"], str(path))
    likely = [each for each in (name, op.base, "solve") if each in defined] or defined
    if not likely or (len(likely) > 1 and likely is defined):
        choices = (
            f"one of {', '.join(defined)}" if defined else "it defines none that Python can call"
        )
        raise OpkilnError(f"say which function of {path} is meant, as {path.name}:NAME; {choices}")
    return str(likely[0])


def _from_python(op: Operator, path: Path, name: str | None, device: torch.device) -> Guest:
    text = read_source(path)
    language = "cuda" if "cpp_extension" in text else python.language_of(text)
    if simulated := device.type == "cpu" and (language != "pytorch" or "cuda" in text):
        simulate_gpu(chosen_arch())
    try:
        module = import_file(path)
    except CompileError:
        raise
    except Exception as error:
        line = error.lineno if isinstance(error, SyntaxError) else line_of(path, error)
        raise CompileError(f"{path}:{line}: error: {type(error).__name__}: {error}") from None
    defined = [node.name for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    plain = [each for each in defined if inspect.isfunction(getattr(module, each, None))]
    plain = [each for each in plain if each == name or not each.startswith("_")]
    if name and name not in defined and hasattr(module, name):
        plain.append(name)
    name = _chosen(op, path, name, plain)
    own = getattr(module, name)
    run = for_host_tensors(own) if simulated else own
    label, described = f"{path.name}:{name}", _python_parameters(own)
    function = adapted(op, run, described, f"{label}{inspect.signature(own)}", usual(op))
    has_gradient = _has_gradient(op, function, device)
    return Guest(
        label, language, function, op.dtypes[:1], simulated, has_gradient, None, code_lines([path])
    )


def _guest(
    op: Operator, own: Callable[..., Any], name: str, device: torch.device, lines: int | None = None
) -> Guest:
    dtypes, shown = op.dtypes[:1], name
    if isinstance(own, CFunction):
        parameters, shown = own.function.parameters, str(own.function)
        kinds = (
            "t" if p.pointer else "f" if p.dtype and p.dtype.is_floating_point else "i"
            for p in parameters
        )
        described = [
            GuestParameter(p.name, kind) for p, kind in zip(parameters, kinds, strict=True)
        ]
        dtypes = (
            tuple(p.dtype for p in parameters[:1] if p.dtype and p.dtype in op.dtypes) or dtypes
        )
    elif isinstance(own, ExtensionFunction):
        described = [GuestParameter("", kind.replace("b", "i")) for kind in own.kinds]
        shown = f"{name}, of {len(own.kinds)} parameters,"
    else:
        function = adapted(op, own, _python_parameters(own), name, usual(op))
        return Guest(
            name, "python", function, dtypes, has_gradient=_has_gradient(op, function, device)
        )
    language, simulated = "bang" if own.program.is_bang else "cuda", device.type == "cpu"
    function = adapted(op, own, described, shown, usual(op))
    return Guest(name, language, function, dtypes, simulated, False, own.program, lines)


def _python_parameters(function: Callable[..., Any]) -> list[GuestParameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise OpkilnError(f"{function!r} has no signature; wrap it in a lambda") from None
    kinds = {"int": "i", "float": "f", "Tensor": "t"}
    return [
        GuestParameter(
            p.name,
            kinds.get(str(getattr(p.annotation, "__name__", p.annotation)).split(".")[-1], ""),
            p.default is not p.empty,
        )
        for p in parameters
        if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]


def usual(op: Operator) -> Arguments:
    """Return the arguments of the operator's first workload, with no data in the tensors."""
    found = workloads(op, "cuda") or workloads(op, "cpu") or op.workloads
    if not found:
        raise OpkilnError(f"{op.base} has no workload, from which to learn its usual arguments")
    return shapes_of(found[0])


def _has_gradient(op: Operator, function: Callable[..., Any], device: torch.device) -> bool:
    """Tell whether autograd follows the function, on the first case that it accepts."""
    for case in op.cases(Samples.seeded(op.dtypes[0], device)) if op.cases and op.gradient else ():
        with contextlib.suppress(OpkilnError), torch.enable_grad():
            leaves = oracle.map_tensors(
                op, case.arguments, lambda x: x.requires_grad_(x.is_floating_point())
            )
            return bool(getattr(as_tuple(function(*leaves))[0], "requires_grad", False))
    return False
