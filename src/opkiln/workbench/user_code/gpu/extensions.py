"""Make `torch.utils.cpp_extension` build for the simulator: `load`, `load_inline` and setup.py."""

import functools
import importlib.util
import inspect
import re
import shlex
import tempfile
import types
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from opkiln.core import torch_private
from opkiln.core.cache import write_atomically
from opkiln.core.errors import OpkilnError
from opkiln.sim.cuda import pytorch, toolkit
from opkiln.sim.cuda.extension import Extension, build_small, build_whole
from opkiln.sim.staging import Program
from opkiln.workbench.process.worker import off_the_clock
from opkiln.workbench.user_code.gpu import torch_device
from opkiln.workbench.user_code.gpu.inline_lines import with_script_lines
from opkiln.workbench.user_code.gpu.state import SimulatedGpu
from opkiln.workbench.user_code.loading.small_extension import SmallExtension

_loaded: dict[bytes, Any] = {}  # A second copy of a library would register its operators again.


def load_whole(name: str, image: bytes, is_python_module: bool) -> Any:
    """Load what `build_whole` made. Return its module, or else its path as PyTorch does."""
    if image not in _loaded:
        with tempfile.NamedTemporaryFile(prefix="opkiln-", suffix=".so") as file:
            file.write(image)
            file.flush()
            torch_device.images[file.name] = image
            if is_python_module:
                # pybind11 remembers modules by name, and a notebook builds many under one name.
                unique = f"opkiln_{len(_loaded)}.{name}"
                spec = importlib.util.spec_from_file_location(unique, file.name)
                assert spec and spec.loader
                spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            else:
                torch.ops.load_library(file.name)
            _loaded[image] = module if is_python_module else file.name
    return _loaded[image]


def _load_small(extension: Extension, image: bytes) -> types.ModuleType:
    small = SmallExtension(Program(extension.sources[0]), image)
    torch_device.images[small.library._name] = image
    module = types.ModuleType(extension.name)

    def bound(name: str) -> Callable[..., Any]:
        def function(*arguments: Any, **keywords: Any) -> Any:
            return small.call(name, arguments, keywords, lends=False)

        function.__name__ = function.__qualname__ = name
        return function

    vars(module).update({name: bound(name) for name in small.kinds})
    return module


def _described(
    gpu: SimulatedGpu,
    name: str,
    sources: Iterable[str],
    cpp_flags: Iterable[str],
    cuda_flags: Iterable[str],
    include_dirs: Iterable[str],
) -> Extension:
    """Of the flags, only macros and folders of headers mean anything to the simulator."""
    from torch.utils.cpp_extension import COMMON_NVCC_FLAGS

    folders = list(map(Path, include_dirs))

    def macros(flags: Iterable[str]) -> list[str]:
        words = re.sub(r"(^|\0)(-[DUI])\0", r"\1\2", "\0".join(shlex.split(" ".join(flags))))
        folders.extend(Path(each[2:]) for each in words.split("\0") if each.startswith("-I"))
        return [each for each in words.split("\0") if each.startswith(("-D", "-U"))]

    flags = macros(cpp_flags), macros([*COMMON_NVCC_FLAGS, *cuda_flags])
    vendors = [*pytorch.include_dirs(), *toolkit.include_dirs()]
    own = [
        folder
        for folder in folders
        if not any(folder.resolve().is_relative_to(each) for each in vendors)
        and not (folder / "cuda_runtime_api.h").exists()
    ]
    return Extension(name, list(map(Path, sources)), gpu.card.arch, gpu.check, {}, own, *flags)


def _load(gpu: SimulatedGpu, given: dict[str, Any]) -> Any:
    if given["is_standalone"]:
        raise OpkilnError("the simulator builds no standalone extension; use `opkiln run FILE.cu`")
    lists = ("sources", "extra_cflags", "extra_cuda_cflags", "extra_include_paths")
    extension = _described(gpu, given["name"], *(given[key] or [] for key in lists))
    with off_the_clock():
        small = build_small(extension) if given["is_python_module"] else None
        image = small or build_whole(extension)
    if small:
        return _load_small(extension, small)
    return load_whole(extension.name, image, given["is_python_module"])


def _build_for_setup(gpu: SimulatedGpu, command: Any) -> None:
    for each in command.extensions:
        flags = each.extra_compile_args
        flags = flags if isinstance(flags, dict) else {"cxx": flags, "nvcc": flags}
        macros = [f"-D{name}={1 if value is None else value}" for name, value in each.define_macros]
        both = (map(shlex.quote, [*macros, *flags.get(key, [])]) for key in ("cxx", "nvcc"))
        folders = [*each.include_dirs, *command.include_dirs]
        name = each.name.rpartition(".")[2]
        image = build_whole(_described(gpu, name, each.sources, next(both), next(both), folders))
        write_atomically(Path(command.get_ext_fullpath(each.name)), image)


def install(gpu: SimulatedGpu) -> None:
    from torch.utils import cpp_extension

    signature = inspect.signature(torch_private.build_extension)
    real_inline = cpp_extension.load_inline

    @functools.wraps(real_inline)
    def load_inline(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(real_inline).bind(*arguments, **keywords).arguments
        for key in given.keys() & {"cpp_sources", "cuda_sources"}:
            texts: Sequence[str] = [given[key]] if isinstance(given[key], str) else given[key] or []
            language = "C++" if key == "cpp_sources" else "CUDA"
            given[key] = [
                with_script_lines(t, f"<{language} of {given['name']}>") for t in texts if t
            ]
        # PyTorch writes the sources to this folder, and its own is shared by name between scripts.
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            return real_inline(**given | {"build_directory": folder, "use_pch": False})

    cpp_extension.load_inline = load_inline
    torch_private.replace(
        "build_extension", lambda *a, **k: _load(gpu, signature.bind(*a, **k).arguments)
    )
    cpp_extension.BuildExtension.build_extensions = lambda self: _build_for_setup(gpu, self)  # type: ignore[method-assign]
    cpp_extension.CUDA_HOME = cpp_extension.CUDA_HOME or str(toolkit.include_dirs()[0].parent)
