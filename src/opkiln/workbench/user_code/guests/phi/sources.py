"""Find an operator's files in a folder of PHI kernels, and the names of a kernel's parameters."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opkiln.sim.staging import Program, read_source

_IN_PADDLE = "paddle/phi/kernels/"
_DEVICE_FOLDERS = ("cpu", "gpu", "gpudnn", "kps")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_REGISTRATION = re.compile(r"PD_REGISTER_\w+\(\s*(\w+)\s*,\s*(\w+)")
_ATTRIBUTE = re.compile(r"__attribute__\s*\(\(\w+\)\)|\[\[\w+\]\]|^#.*", re.MULTILINE)


@dataclass(frozen=True)
class SourceFile:
    program: Program
    registers: frozenset[str]  # the names of its kernels
    names_the_gpu: bool  # A .cc file may register its kernels for the GPU as well.

    @property
    def is_cuda(self) -> bool:
        return self.program.path.suffix.lower() == ".cu"


def source_files(path: Path) -> list[SourceFile]:
    """List the .cc and .cu files of a folder and of its devices' folders, or the one file."""
    if path.is_dir():
        root, folders = path, [path, *(path / name for name in _DEVICE_FOLDERS)]
        paths = sorted(file for folder in folders for file in folder.glob("*.[cC][cCuU]"))
    else:
        root, paths = path.absolute().parent, [path]
        root = root.parent if root.name in _DEVICE_FOLDERS else root
    files = []
    for file in paths:
        found = _REGISTRATION.findall(_COMMENT.sub("", read_source(file)))
        devices = {device for _, device in found}
        program = Program(file, {}, [root], prefix=_IN_PADDLE)
        names = frozenset(name for name, _ in found)
        files.append(SourceFile(program, names, bool(devices & {"GPU", "GPUDNN", "KPS"})))
    return files


def parameter_names(kernel: str, texts: Sequence[str]) -> list[str]:
    """Return the names of a registered kernel's parameters, after its context, or none.

    PHI's registry keeps only their types. `texts` are the preprocessed files.
    """
    registration = re.compile(rf'"{kernel}"\s*,[^;]*?decltype\s*\(\s*&\s*(?:\w*::)*(\w+)')
    for text in texts:
        if not (function := registration.search(text)):
            continue
        lists = re.findall(rf"\bvoid\s+{function[1]}\s*\(([^;{{]*)\)\s*{{", text)
        parameters = re.sub(r"<[^<>]*>", "", _ATTRIBUTE.sub("", lists[-1])) if lists else ""
        return [re.split(r"\W", each.strip())[-1] for each in parameters.split(",")[1:]]
    return []
