"""Compile C++ against the installed Paddle's headers and libraries."""

import importlib.metadata
import importlib.util
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from opkiln.core.cache import cached
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.core.host_compiler import find_compiler
from opkiln.sim.staging import Program, stage
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.process.worker import off_the_clock

# Paddle's headers include those of other libraries, which its wheel leaves out. Each entry has a
# package, a header from its top folder, and a pattern for the names of its headers.
_LIBRARIES = {
    "Eigen": ("cmeel-eigen", "signature_of_eigen3_matrix_library", r"(unsupported/)?Eigen/"),
    "MKL": ("mkl-include==2019.0", "mkl.h", r"mkl\w*\.h"),
}
_MISSING_HEADER = re.compile(r"error: '?([\w/.]+)'?:? (?:No such file|file not found)")
_CUDA_HEADER = r"cu(da|blas|dnn|fft|rand|solver|sparse|tlass|b/)|thrust/|nccl"
_FLAGS = ("-std=c++17", "-O2", "-w", "-fPIC")
_MOST_ERRORS = 10


def paddle_home() -> Path:
    if not (spec := importlib.util.find_spec("paddle")) or not spec.origin:
        raise OpkilnError(
            "PHI kernels need Paddle: pip install paddlepaddle (opkiln's `paddle` extra)"
        )
    return Path(spec.origin).parent


def _headers_in(requirement: str, landmark: str) -> list[Path]:
    try:
        files = importlib.metadata.files(requirement.partition("=")[0]) or []
    except importlib.metadata.PackageNotFoundError:
        return []
    return [Path(str(file.locate())).parent for file in files if file.name == landmark][:1]


def header_flags(include_dirs: Sequence[Path]) -> list[str]:
    """Return the preprocessor's flags. The user's folders come first, to replace any other."""
    home = paddle_home()
    own = [*(each.absolute() for each in include_dirs), Path(__file__).with_name("include")]
    others = [
        *(home / "include" / "third_party" / each for each in ("", "install/onednn/include")),
        *(each for package, mark, _ in _LIBRARIES.values() for each in _headers_in(package, mark)),
        sysconfig.get_paths()["include"],
    ]
    has_mkl = (home / "libs" / "libmklml_intel.so").exists()
    return [
        *(f"-I{folder}" for folder in (*own, home / "include")),
        *(f"-isystem{folder}" for folder in others),
        *["-DPADDLE_WITH_MKLML"] * has_mkl,
    ]


def preprocess(program: Program, include_dirs: Sequence[Path]) -> str:
    flags = [*_FLAGS, *header_flags(include_dirs)]
    with scratch_folder() as folder, off_the_clock():
        _compile(["-E", *flags, "-x", "c++", str(stage(program, folder)), "-o", f"{folder}/out"])
        return (folder / "out").read_text("utf-8", "replace").replace(f"{folder}/", "")


def build_library(texts: Sequence[str]) -> bytes:
    """Compile preprocessed files, and link them with Paddle. The cache holds each step."""
    compiler, libraries = find_compiler(), paddle_home() / "libs"

    def step(inputs: dict[str, bytes], flags: Sequence[str]) -> bytes:
        with scratch_folder() as folder:
            for name, content in inputs.items():
                (folder / name).write_bytes(content)
            _compile([*(str(folder / name) for name in inputs), *flags, "-o", f"{folder}/out"])
            return (folder / "out").read_bytes()

    def compiled(text: str) -> bytes:
        key = [text, compiler.identity, *_FLAGS]
        return cached("load", key, lambda: step({"unit.ii": text.encode()}, ["-c", *_FLAGS]))

    def linked() -> bytes:
        objects = {f"{at}.o": compiled(text) for at, text in enumerate(texts)}
        # Without -Bsymbolic-functions, Paddle's TraceKernel would be called in place of the user's.
        flags = ["-shared", "-Xlinker", "-Bsymbolic-functions", f"-L{libraries}"]
        return step(objects, [*flags, "-lphi_core", "-lcommon"])

    with off_the_clock():
        return cached("load", [*texts, compiler.identity, str(libraries), "linked"], linked)


def _compile(arguments: Sequence[str]) -> None:
    try:
        find_compiler().run(arguments)
    except CompileError as error:
        raise explained(str(error).partition("\n")[2]) from None


def explained(log: str) -> CompileError:
    """Keep a compiler's first errors, and say where a missing header is to be had."""
    lines = log.splitlines()
    kept = [line for line in lines if "error" in line][:_MOST_ERRORS] or lines
    missing = _MISSING_HEADER.search(log)
    if missing and re.match(_CUDA_HEADER, missing[1]):
        kept.append(f"note: the CUDA simulator does not provide {missing[1]}")
    elif missing:
        hints = (
            f"Paddle's wheel lacks {name}'s headers: pip install {package}, or give"
            for name, (package, _, pattern) in _LIBRARIES.items()
            if re.match(pattern, missing[1])
        )
        kept.append(f"note: {next(hints, 'give')} the folder that has {missing[1]} with -I")
    return CompileError("\n".join(kept))
