"""Load an ordinary PyTorch extension: built by PyTorch for a GPU, and by us for the simulator."""

import fcntl
import functools
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opkiln.core import torch_private
from opkiln.core.cache import cache_dir, write_atomically
from opkiln.core.errors import CompileError
from opkiln.sim.cuda.extension import Extension, build_small, build_whole
from opkiln.sim.staging import Program, flattened, read_source
from opkiln.workbench.process.worker import off_the_clock
from opkiln.workbench.support.tensors import tensors_in
from opkiln.workbench.user_code import gpu
from opkiln.workbench.user_code.gpu import torch_device
from opkiln.workbench.user_code.gpu.extensions import load_whole
from opkiln.workbench.user_code.loading.functions import default_device
from opkiln.workbench.user_code.loading.small_extension import KIND_NAMES, SmallExtension

_BINDINGS = re.compile(r"^\s*PYBIND11_MODULE\b", re.MULTILINE)
_libraries: list[torch.library.Library] = []  # A library's kernels last as long as it does.


class _WholeExtension:
    """An extension that needs PyTorch's own headers, and so a simulated GPU for its tensors."""

    def __init__(self, extension: Extension, has_bindings: bool) -> None:
        image = build_whole(extension)
        gpu.simulate_gpu(extension.arch, is_hidden=True)
        known = set(torch_private.operator_names())
        self._module = load_whole(extension.name, image, has_bindings)
        self.kinds = _kinds_of(self._module) if has_bindings else {}
        for name in set(torch_private.operator_names()) - known:
            _serve_cpu_tensors(name)

    def call(
        self, name: str, given: Sequence[Any], keywords: Mapping[str, Any], lends: bool
    ) -> Any:
        function = getattr(self._module, name)
        return (torch_device.for_host_tensors(function) if lends else function)(*given, **keywords)


def _serve_cpu_tensors(name: str) -> None:
    """Let an operator that has no kernel for the CPU take CPU tensors, as all of `load` does."""
    if torch_private.has_kernel_for(name, "CPU"):
        return
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    _libraries[-1].impl(rest, torch_device.for_host_tensors(operator), "CPU")


class _ExtensionBuilds:
    """An extension's builds for the simulator and for a GPU, each made when it is first needed."""

    def __init__(self, program: Program) -> None:
        self.program, self._files = program, (program.path, *program.companions)
        self.has_bindings = any(_BINDINGS.search(read_source(file)) for file in self._files)

    @functools.cached_property
    def simulated(self) -> SmallExtension | _WholeExtension:
        program = self.program
        extension = Extension(
            "opkiln_extension",
            self._files,
            program.arch,
            True,
            program.defines,
            program.include_dirs,
        )
        with off_the_clock():
            if not (image := build_small(extension, as_one_file=True)):
                return _WholeExtension(extension, self.has_bindings)
        small = SmallExtension(program, image)
        torch_device.images[small.library._name] = image
        return small

    @functools.cached_property
    def real(self) -> Any:
        from torch.utils import cpp_extension

        files = self._files
        texts = [flattened(self.program, file) for file in files]
        name = (
            "opkiln_" + hashlib.sha256(repr([texts, torch.__version__]).encode()).hexdigest()[:16]
        )
        folder = cache_dir() / "extensions" / name
        sources = [folder / f"unit{at}{file.suffix.lower()}" for at, file in enumerate(files)]
        for source, text in zip(sources, texts, strict=True):
            if not source.exists():
                write_atomically(source, text.encode())
        try:
            with off_the_clock(), (folder / "held").open("w") as held:
                # A killed build leaves PyTorch's lock behind, and the next would wait for ever.
                fcntl.flock(held, fcntl.LOCK_EX)
                (folder / "lock").unlink(missing_ok=True)
                return cpp_extension.load(
                    name,
                    [*map(str, sources)],
                    build_directory=str(folder),
                    is_python_module=self.has_bindings,
                )
        except (RuntimeError, OSError, ImportError) as error:
            raise CompileError(f"PyTorch cannot build {self.program.path}: {error}") from error


class ExtensionFunction:
    def __init__(self, builds: _ExtensionBuilds, name: str, kinds: str) -> None:
        self.program, self.kinds, self._builds, self._name = builds.program, kinds, builds, name

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_cuda = any(x.is_cuda for x in tensors_in([arguments, keywords]))
        if is_cuda and not gpu.simulated_gpu():
            return getattr(self._builds.real, self._name)(*arguments, **keywords)
        return self._builds.simulated.call(self._name, arguments, keywords, lends=not is_cuda)


def functions_in(program: Program) -> dict[str, ExtensionFunction]:
    builds = _ExtensionBuilds(program)
    if default_device(program) < 0:
        kinds = builds.simulated.kinds
    else:
        kinds = _kinds_of(builds.real) if builds.real and builds.has_bindings else {}
    return {name: ExtensionFunction(builds, name, each) for name, each in kinds.items()}


def _kinds_of(module: Any) -> dict[str, str]:
    """Return the kinds of each function's parameters, from the signature in its docstring."""
    functions = {n: f for n, f in vars(module).items() if n[0] != "_" and callable(f)}
    return {name: _kinds_in(function.__doc__ or "") for name, function in functions.items()}


def _kinds_in(docstring: str) -> str:
    types = re.findall(r"\w+: ([^,)]+)", docstring.partition(") ->")[0].lower())
    return "".join(
        next((k for k, name in KIND_NAMES.items() if name.lower() in t), "f") for t in types
    )
