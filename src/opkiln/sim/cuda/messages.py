"""Add to a compiler's errors what a user of the simulator needs to know about them."""

import re

from opkiln.sim.cuda import toolkit
from opkiln.sim.cuda.cards import DEFAULT_ARCH
from opkiln.sim.staging import Program, includes_in, staged_text
from opkiln.sim.toolchain import missing_main

_MISSING_NAME = re.compile(
    r"(?:undeclared identifier|unknown type name) .((?:__|cu)\w+)"
    r"|[\u2018']((?:__|cu)\w+)[\u2019'] (?:was not declared|does not name a type)"
)
_OF_HOPPER = re.compile(
    r"(?i)cluster|wgmma|tensor_?map|cp_async_bulk|barrier_arrive_tx|sm_?90|architecture 900"
)
# The linker names the object files and sections, which are the simulator's own.
_LINKER_NOISE = re.compile(
    r"(?m)^\S*ld(\.lld)?: (\S+\.o: in function .*\n)?|\S+/\d+\.o:|:?\(\.text\S*\)"
)


def refused_by_nvcc(errors: str, program: Program) -> str:
    return "\n".join(
        [errors, "note: nvcc refuses this, so the simulator does too", *_notes(errors, program)]
    )


def explained(log: str, program: Program, nvcc_accepts: bool) -> str:
    if plain := missing_main(log, program.path):
        return plain
    notes = _notes(log, program)
    if re.search("undefined (reference|symbol)", log):
        notes.append(
            "note: name every source file of the program, as in: opkiln run main.cu more.cpp"
        )
    elif nvcc_accepts and not re.search(
        r"multiple definition|duplicate symbol|cannot find -l", log
    ):
        notes.append("note: nvcc accepts this, so it is the simulator that lacks something")
    elif not notes and (names := sorted({a or b for a, b in _MISSING_NAME.findall(log)})):
        notes.append(
            f"note: nothing defines {', '.join(names)}. If it is a helper, define it or include "
            "its header; if CUDA has it, the simulator does not provide it"
        )
    return "\n".join([_LINKER_NOISE.sub("", log), *notes])


def _notes(log: str, program: Program) -> list[str]:
    headers = dict.fromkeys(
        name for unit in program.units() for name in includes_in(staged_text(unit))
    )
    notes = [
        f"note: {header} is not installed, and was left out; `pip install {package}` brings it"
        for header in headers
        if (package := toolkit.missing_package(header))
    ]
    if (arch := program.arch or DEFAULT_ARCH) < 90 and _OF_HOPPER.search(log):
        notes.append(f"note: the simulated card is sm_{arch}; for Hopper, pass --arch sm_90")
    return notes
