"""Build kernels for Paddle's PHI against the installed Paddle, and call them through its registry.

Loading a kernel replaces Paddle's own of that name for the whole process, which is one more reason
why the commands do it in a child.
"""

import ctypes
import functools
import importlib.util
import re
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opkiln.core.cache import cached
from opkiln.core.contract import Operator
from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import CompileError, NoKernelError, OpkilnError
from opkiln.core.host_compiler import HostCompiler, find_compiler, load_library
from opkiln.core.sources import code_lines
from opkiln.core.tensors import TensorInfo, dense
from opkiln.dispatch.direct import allocate, infos
from opkiln.dispatch.planning import describe
from opkiln.sim.report import KernelFault
from opkiln.sim.staging import Program, flattened, read_source
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.process.worker import off_the_clock
from opkiln.workbench.support.toolchains import find_nvcc
from opkiln.workbench.user_code.guests.guest import Guest

_BRIDGE = Path(__file__).with_name("phi_bridge.cc")
_IN_PADDLE = "paddle/phi/kernels/"
_GRADIENT = re.compile(r"void\s+\w+GradKernel\s*\(([^)]*)\)")
_MOST_DIMENSIONS = 9


def _paddle() -> Path:
    if not (spec := importlib.util.find_spec("paddle")) or not spec.origin:
        raise OpkilnError(
            "PHI kernels need Paddle: pip install paddlepaddle (opkiln's `paddle` extra)"
        )
    return Path(spec.origin).parent


def _build(text: str, compiler: HostCompiler, suffix: str = ".cc") -> bytes:
    home = _paddle()
    folders = [home / "include", home / "include" / "third_party", sysconfig.get_paths()["include"]]
    flags = ["-std=c++17", "-O2", "-w", "-shared", *(f"-I{folder}" for folder in folders)]
    flags += ["-Xcompiler=-fPIC", "-DPADDLE_WITH_CUDA"] if suffix == ".cu" else ["-fPIC"]
    # Without -Bsymbolic-functions, Paddle's TraceKernel would be called in place of the user's.
    linked = ["-Xlinker", "-Bsymbolic-functions", f"-L{home / 'libs'}", "-lphi_core", "-lcommon"]

    def build() -> bytes:
        with scratch_folder() as folder:
            (source := folder / f"unit{suffix}").write_text(text, "utf-8")
            try:
                compiler.run([str(source), *flags, *linked, "-o", str(folder / "out")])
            except CompileError as error:
                log = str(error).partition("\n")[2].splitlines()
                raise CompileError(
                    "\n".join([line for line in log if "error" in line][:10] or log)
                ) from None
            return (folder / "out").read_bytes()

    version = importlib.import_module("paddle").__version__
    return cached("load", [text, version, compiler.identity, *flags], off_the_clock()(build))


@functools.cache
def _bridge() -> ctypes.CDLL:
    bridge = load_library(_build(_BRIDGE.read_text("utf-8"), find_compiler()))
    bridge.opkiln_dtypes.restype = bridge.opkiln_run.restype = ctypes.c_char_p
    return bridge


def _dtypes(name: str, which: str) -> tuple[torch.dtype, ...]:
    """Return the dtypes for which a kernel is registered.

    `which` is "own" for the user's kernels, or "original" for Paddle's.
    """
    names = _bridge().opkiln_dtypes(name.encode(), which == "own").decode().split()
    return tuple(getattr(torch, each) for each in names if hasattr(torch, each))


def _run(
    name: str,
    which: str,
    inputs: Sequence[Tensor],
    attributes: Sequence[Any],
    wanted: Sequence[TensorInfo],
) -> list[Tensor]:
    if any(not x.numel() or x.dim() > _MOST_DIMENSIONS for x in inputs):
        raise NoKernelError(
            "a PHI kernel gets only tensors that are not empty, of up to 9 dimensions"
        )
    if inputs[0].dtype not in _dtypes(name, which):
        raise NoKernelError(f"{name} is not registered for {dtype_name(inputs[0].dtype)}")
    # PHI sums integers in their own dtype, where the contract may say int64.
    dtype = inputs[0].dtype
    results = [allocate(dense(info.shape, dtype), torch.device("cpu")) for info in wanted]
    tensors = [x.detach().contiguous().resolve_conj() for x in inputs] + results
    words = [len(inputs), len(results)]
    for x in tensors:
        words += [x.data_ptr(), x.itemsize, x.dim(), *x.shape]
    lists = [value if isinstance(value, (tuple, list)) else [value] for value in attributes]
    numbers = [len(lists), *(number for each in lists for number in (len(each), *each))]
    if not all(isinstance(number, (int, float)) for number in numbers):
        raise NoKernelError("a PHI kernel gets only attributes that are numbers or lists of them")
    arrays = (ctypes.c_int64 * len(words))(*words), (ctypes.c_double * len(numbers))(*numbers)
    if thrown := _bridge().opkiln_run(
        name.encode(), which == "own", dtype_name(dtype).encode(), *arrays
    ):
        raise KernelFault(thrown.decode(errors="replace").strip())
    return [result.to(info.dtype) for result, info in zip(results, wanted, strict=True)]


def _forward(op: Operator, which: str, *arguments: Any) -> Any:
    tensors, scalars, options = op.signature.split(arguments)
    wanted = describe(op, infos(tensors), scalars, options)
    return op.signature.result(_run(op.base, which, tensors, scalars + options, wanted))


def _with_gradient(op: Operator, parameters: Sequence[str]) -> Callable[..., Any]:
    """Return the forward kernel as an autograd function whose backward is the `_grad` kernel.

    `parameters` are the names of that kernel's input tensors.
    """

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            ctx.arguments, ctx.out = arguments, _forward(op, "own", *arguments)
            return ctx.out.clone()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Any:
            tensors, scalars, options = op.signature.split(ctx.arguments)
            remaining = iter(tensors)
            named = {"out": ctx.out, "out_grad": grad, "dout": grad}
            inputs = [named[name] if name in named else next(remaining) for name in parameters]
            gradients = _run(f"{op.base}_grad", "own", inputs, scalars + options, infos(tensors))
            return (*gradients, *[None] * len(scalars + options))

    return Function.apply


def attach(op: Operator, path: Path) -> Guest:
    folder = (
        path if path.is_dir() else path.parent.parent if path.parent.name == "cpu" else path.parent
    )
    files = (
        sorted([*path.glob("*.[cC][cC]"), *path.glob("cpu/*.[cC][cC]")])
        if path.is_dir()
        else [path]
    )
    names = (op.base, f"{op.base}_grad")
    registration = re.compile(rf"PD_REGISTER_\w+\(\s*({'|'.join(names)})\s*,")
    if not (files := [file for file in files if registration.search(read_source(file))]):
        raise OpkilnError(f"no .cc file of {path} has PD_REGISTER_KERNEL({op.base}, ...)")
    _paddle()
    texts = [flattened(Program(file, {}, [folder], prefix=_IN_PADDLE), file) for file in files]
    for name in names:
        _bridge().opkiln_keep_originals(name.encode())
    for text in texts:
        load_library(_build(text, find_compiler()))
    if importlib.import_module("paddle").is_compiled_with_cuda() and (nvcc := find_nvcc()):
        for file in folder.glob("gpu/*.cu"):  # These are only compiled, and never run.
            _build(
                flattened(Program(file, {}, [folder], prefix=_IN_PADDLE), file),
                HostCompiler((nvcc,)),
                ".cu",
            )
    if not (dtypes := tuple(each for each in op.dtypes if each in _dtypes(op.base, "own"))):
        raise OpkilnError(f"{path} registers no CPU kernel of {op.base} for a dtype that it takes")
    signatures = _GRADIENT.findall("".join(texts)) if _dtypes(names[1], "own") else []
    function: Callable[..., Any] = functools.partial(_forward, op, "own")
    if signatures:
        function = _with_gradient(op, re.findall(r"DenseTensor\s*&\s*(\w+)", signatures[-1]))
    lines = code_lines(files)
    return Guest(
        path.absolute().name, "phi", function, dtypes, False, bool(signatures), None, lines, True
    )


def paddles_own(op: Operator) -> list[Callable[..., Any]]:
    """Return Paddle's own kernel of this name, called as the user's is, or an empty list."""
    return [functools.partial(_forward, op, "original")] if _dtypes(op.base, "original") else []
