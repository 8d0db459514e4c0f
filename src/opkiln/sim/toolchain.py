"""Drive the host compiler for a simulator: preprocess, compile with tracing, link a runtime."""

import contextlib
import functools
import hashlib
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from opkiln.core.cache import cached
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.core.host_compiler import HostCompiler, find_compiler
from opkiln.core.sources import joined

Product = Literal["program", "library", "object"]

NATIVE = Path(__file__).with_name("native")
_SHARED_INCLUDE = Path(__file__).resolve().with_name("include")

# Accelerators wrap integers and let any pointer alias any other, and users' code counts on both.
_LANGUAGE = "-std=c++17 -fPIC -fvisibility=hidden -fwrapv -fno-strict-aliasing -fsigned-char"
# With DWARF 5, addr2line 2.40 gives some lines of a header to the main file.
_CODE = (
    "-gdwarf-4 -g1 -w -Wno-narrowing -fno-plt -fno-math-errno -fno-stack-protector "
    "-fno-builtin-printf"
)
_TRACED = "-fsanitize=thread,alignment -fno-builtin-memset -fno-builtin-memmove"
_FLAGS = {
    # The key is (is clang, is traced). Traced code is optimised only in ways that do not split,
    # move or duplicate a memory access.
    (False, False): "-O2",
    (False, True): f"{_TRACED} -fsanitize=bounds -O1 -fno-tree-sra -fno-tree-loop-im "
    "-fno-tree-sink -fno-tree-ch -fno-thread-jumps -fno-tree-dominator-opts -fno-tree-phiprop "
    "--param=tsan-distinguish-volatile=1 --param=tsan-instrument-func-entry-exit=0",
    (True, False): "-O2 -fno-sanitize=undefined",
    (True, True): f"-O0 -fno-sanitize=undefined {_TRACED} -fsanitize=array-bounds "
    "-fno-sanitize-trap=all -mllvm -tsan-distinguish-volatile "
    "-mllvm -tsan-instrument-read-before-write -mllvm -tsan-instrument-func-entry-exit=0",
}
_GCC_ONLY = "-fno-gnu-unique -fstack-clash-protection -fmax-errors=10 -fno-diagnostics-show-caret"
# A program's traced copies of the C++ library's templates must not replace the runtime's own.
_EXPORTS = "{ local: _ZSt*; _ZNSt*; _ZNKSt*; _ZN9__gnu_cxx*; _ZNK9__gnu_cxx*; };"
# PyTorch loads CUDA's real runtime. A symbol version keeps simulated code from binding to that one.
_VERSIONS = "OPKILN_SIM { global: cu*; };"
_TRACED_FUNCTIONS = ("memcpy", "memmove", "memset")
_building_runtime = threading.Lock()


@dataclass(frozen=True)
class RuntimeLibrary:
    """A simulator's shared library. It is built once, and everything simulated links with it."""

    main: Path
    include_dir: Path  # the headers that simulated code sees
    wrapped: tuple[str, ...]  # C functions that it stands in for
    vendor_flags: Callable[[], list[str]] = list  # They lead to the real headers that it uses.

    def header_flags(self) -> list[str]:
        own = ("-isystem", str(self.include_dir), "-isystem", str(_SHARED_INCLUDE))
        return [*own, *self.vendor_flags()]

    @functools.cached_property
    def _text(self) -> str:
        return joined((self.main,), (self.include_dir, _SHARED_INCLUDE, NATIVE))

    @functools.cached_property
    def digest(self) -> str:
        """Return a hash of the runtime's source and all of its headers."""
        paths = (*self.include_dir.rglob("*.h"), *_SHARED_INCLUDE.rglob("*.h"))
        headers = [path.read_text("utf-8") for path in sorted(paths)]
        return digest(repr([self._text, headers, self.wrapped, self.vendor_flags()]).encode())

    @property
    def name(self) -> str:
        return f"libopkiln-sim-{self.digest[:16]}.so"

    def image(self) -> bytes:
        flags = [*_LANGUAGE.split(), "-O2", "-w", "-shared", f"-Wl,-soname,{self.name}", "-pthread"]

        def build() -> bytes:
            with scratch_folder() as folder:
                arguments = [*flags, *self.header_flags(), "-o", str(folder / "out")]
                (folder / "versions").write_text(_VERSIONS)
                arguments += ["-Xlinker", f"--version-script={folder / 'versions'}"]
                _compiler().run(["-x", "c++", "-", *arguments], self._text)
                return (folder / "out").read_bytes()

        with _building_runtime:
            return cached("sim", [*flags, _VERSIONS, _compiler().identity], build)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            yield Path(folder)
    except BrokenPipeError:
        raise  # Our own output was closed, which is no fault of the folder.
    except OSError as error:
        raise OpkilnError(
            f"cannot build or run in a temporary folder: {error}; check TMPDIR"
        ) from error


def identity(runtime: RuntimeLibrary) -> list[str]:
    """Return the parts of a cache key that stand for the simulator and the compiler."""
    rewriters = sorted(Path(__file__).parent.rglob("*.py"))
    return [runtime.digest, _compiler().identity, _digest_of(tuple(rewriters))]


def preprocess(source: Path, runtime: RuntimeLibrary, flags: Sequence[str]) -> str:
    output = source.with_suffix(".ii")
    arguments = ["-E", *_LANGUAGE.split(), "-w", "-U_FORTIFY_SOURCE", *runtime.header_flags()]
    _run([*arguments, *flags, "-x", "c++", str(source), "-o", str(output)])
    return output.read_text("utf-8", errors="replace").replace(f"{source.parent}/", "")


def compile_unit(preprocessed: str, traced: bool, more_flags: Sequence[str]) -> bytes:
    """Compile to an object file with `-c` among the flags, or to assembly with `-S`."""
    flags = f"{_LANGUAGE} {_CODE} {_FLAGS[is_clang(), traced]} {'' if is_clang() else _GCC_ONLY}"
    return _output_of({"unit.ii": preprocessed.encode()}, [*flags.split(), *more_flags])


def assemble(assembly: str) -> bytes:
    return _output_of({"unit.s": assembly.encode("latin-1")}, ["-c", "-gdwarf-4"])


def compile_file(source: Path, runtime: RuntimeLibrary, more_flags: Sequence[str]) -> bytes:
    """Compile a C or C++ file that needs no rewriting and no tracing to an object file."""
    flags = [*f"{_LANGUAGE} {_CODE}".split(), *runtime.header_flags(), *more_flags]
    if source.suffix == ".c":
        flags = ["-x", "c", *(flag for flag in flags if not flag.startswith("-std="))]
    return _output_of({}, ["-c", *flags, *["-fno-sanitize=undefined"] * is_clang(), str(source)])


def link(
    files: Mapping[str, bytes],
    runtime: RuntimeLibrary,
    kind: Product,
    home: str = "$ORIGIN",
    more_flags: Sequence[str] = (),
) -> bytes:
    """Link object or assembly files, which are given by name. An object is linked again later."""
    flags = [f"-Wl,--wrap={name}" for name in (*_TRACED_FUNCTIONS, *runtime.wrapped)]
    if kind == "object":
        return _output_of(files, [*more_flags, *flags, "-r", "-nostdlib"])
    with scratch_folder() as folder:
        (folder / runtime.name).write_bytes(runtime.image())
        (folder / "exports").write_text(_EXPORTS)
        flags += [str(folder / runtime.name), "-g", "-shared" if kind == "library" else "-pthread"]
        if kind == "program" and is_clang():
            flags.append("-pie")  # zig would fix the addresses, but symbolic takes offsets.
        for option in (f"--version-script={folder / 'exports'}", "-rpath", home):
            flags += ["-Xlinker", option]
        return _output_of(files, [*more_flags, *flags])


def missing_main(log: str, path: Path) -> str | None:
    """Return a plain error if a linker's log shows that the program has no main()."""
    if re.search(r"undefined (reference to .|symbol: )main\b", log):
        return f"{path}: error: there is no main(), so there is nothing to run"
    return None


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def is_clang() -> bool:
    return _is_clang(_compiler())


def warnings(preprocessed: str, name: str) -> list[tuple[str, int]]:
    """Return the file and line of each warning that the compiler gives for -W`name`."""
    with scratch_folder() as folder:
        (source := folder / "unit.ii").write_text(preprocessed, "utf-8")
        flags = [*_LANGUAGE.split(), "-Wno-narrowing", f"-W{name}"]
        log = _compiler().run(["-S", "-o", str(folder / "out"), *flags, str(source)])
    found = re.findall(rf"^(.+?):(\d+):\d+: warning: .*\[-W{name}\]$", log, re.MULTILINE)
    return [(file, int(line)) for file, line in found]


def _output_of(files: Mapping[str, bytes], flags: Sequence[str]) -> bytes:
    """Run the compiler on these files, which are given by name, and return the file it writes."""
    with scratch_folder() as folder:
        for name, content in files.items():
            (folder / name).write_bytes(content)
        _run([*(str(folder / name) for name in files), *flags, "-o", str(folder / "out")])
        return (folder / "out").read_bytes()


def _run(arguments: Sequence[str]) -> None:
    """Run the compiler. A failure's message is its log, without the lines about our rewriting."""
    try:
        _compiler().run(arguments)
    except CompileError as error:
        heading, _, log = str(error).partition("\n")
        noise = re.compile(r".*: In lambda function:|compilation terminated.*|collect2: .*")
        kept = [line for line in log.splitlines() if not noise.fullmatch(line)]
        raise CompileError("\n".join(kept) if "error" in log else f"{heading}\n{log}") from None


def _compiler() -> HostCompiler:
    """Return the host compiler. zig is run as `c++`, so that it links the C++ library."""
    program, *rest = find_compiler().command
    return HostCompiler((program, *(["c++", *rest[1:]] if rest[:1] == ["cc"] else rest)))


@functools.cache
def _is_clang(compiler: HostCompiler) -> bool:
    return "clang" in compiler.run(["--version"])


@functools.cache
def _digest_of(files: tuple[Path, ...]) -> str:
    return digest(b"".join(path.read_bytes() for path in files))
