"""Find Cambricon's compiler, and build with it."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opkiln.core.cache import cached
from opkiln.core.errors import CompileError
from opkiln.core.host_compiler import HostCompiler
from opkiln.sim.bang.stand_in import is_stand_in
from opkiln.sim.toolchain import scratch_folder


@dataclass(frozen=True)
class Cncc:
    path: Path

    @property
    def is_stand_in(self) -> bool:
        return is_stand_in(self.path)

    @property
    def libraries(self) -> Path:
        return self.path.resolve().parents[1] / "lib64"

    def build(self, source: Path, output: Path, arch: int, flags: Sequence[str] = ()) -> None:
        usual = [f"--bang-mlu-arch=mtp_{arch}", "-O3", "-std=c++17", *flags]
        linked = [f"-L{self.libraries}", f"-Wl,-rpath,{self.libraries}", "-lcnrt"]
        linked += [f"-l{n}" for n in ("cndrv", "cndev") if (self.libraries / f"lib{n}.so").exists()]
        linked += ["-lstdc++", "-lm"]  # cncc does not link the C++ library by itself.
        try:
            HostCompiler((str(self.path),)).run([str(source), "-o", str(output), *usual, *linked])
        except CompileError as error:
            raise CompileError(str(error).partition("\n")[2].strip()) from None

    def build_library(self, text: str, arch: int) -> bytes:
        def build() -> bytes:
            with scratch_folder() as folder:
                (folder / "kernel.mlu").write_text(text, "utf-8")
                self.build(folder / "kernel.mlu", folder / "out", arch, ["-fPIC", "-shared"])
                return (folder / "out").read_bytes()

        return cached("bang", [text, str(arch), HostCompiler((str(self.path),)).identity], build)


def find_compilers() -> list[Cncc]:
    """List every cncc: the one in NEUWARE_HOME first, then those on the PATH."""
    home = os.environ.get("NEUWARE_HOME")
    folders = [f"{home}/bin"] * bool(home) + os.get_exec_path()
    found = (shutil.which("cncc", path=folder) for folder in folders if folder)
    return list(dict.fromkeys(Cncc(Path(path).absolute()) for path in found if path))


def real_compiler() -> Cncc | None:
    return next((cncc for cncc in find_compilers() if not cncc.is_stand_in), None)


def chosen_compiler() -> Cncc | None:
    """Pick the backend's cncc. The stand-in counts only if NEUWARE_HOME names it."""
    home = os.environ.get("NEUWARE_HOME")
    named = home and shutil.which("cncc", path=f"{home}/bin")
    return Cncc(Path(named).absolute()) if named else real_compiler()
