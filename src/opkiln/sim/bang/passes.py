"""Compile a file twice, as cncc does: its kernels with tracing, and its host code at full speed.

Both passes read the same text. The host's launches find the device's kernels by name, through
include/opkiln_sim/kernel.h.
"""

import hashlib
import re

from opkiln.sim import toolchain
from opkiln.sim.bang.declarations import declarations
from opkiln.sim.bang.restrictions import refuse_host_names
from opkiln.sim.bang.rewrite import rewrite
from opkiln.sim.tokens import Code

_WRAM_BANKS = re.compile(r"^#pragma bang walign *\( *(16|64) *\)", re.MULTILINE)
# With these the host reaches a __mlu_device__ variable, of which each pass would have its own.
_SYMBOL_COPIES = {"cnrtMemcpyToSymbol", "cnrtMemcpyFromSymbol"}
# An entry of .init_array that has no priority, and does not enter a kernel.
_HOST_CONSTRUCTOR = re.compile(
    rb'(\.init_array(?:,"aw")?\n\t\.align\s\d+\n)\t\.\w+\t(?!_ZN5oksim5Entry).*\n'
)


def compile_file(
    text: str, arch: int, *, traces_host: bool, exports: bool = False, banks: int = 16
) -> dict[str, bytes]:
    """Compile preprocessed BANG C, and return the files to link.

    With `exports` other programs can call its functions. A pragma overrides `banks`.
    """
    code, pragmas = Code(text), _WRAM_BANKS.findall(text)
    rewritten = rewrite(code, arch, int(pragmas[-1]) if pragmas else banks)
    unit = hashlib.sha256(rewritten.encode()).hexdigest()[:16]
    to_object = ["-c", *["-fvisibility=default"] * exports]

    def heading(name: str) -> str:
        passes = f"enum Pass {{ kBoth, kHost, kDevice }}; constexpr Pass kPass = {name};"
        return (
            f'# 1 "<opkiln>"\nnamespace oksim {{ {passes} constexpr char kUnit[] = "{unit}"; }}\n'
        )

    if traces_host or toolchain.is_clang() or _SYMBOL_COPIES.intersection(code.words):
        files = {f"{unit}.o": toolchain.compile_unit(heading("kBoth") + rewritten, True, to_object)}
    else:
        host = toolchain.compile_unit(heading("kHost") + rewritten, False, [*to_object, "-O3"])
        device = _device_pass(heading("kDevice") + _without_main(code))
        files = {f"{unit}.s": device, f"{unit}.o": host}  # The kernels are entered first.
    refuse_host_names(code, list(declarations(code)), heading("kBoth"))
    return files


def _without_main(code: Code) -> str:
    for at in code.find("main", "("):
        code.replace(at, "oksim_main")
    return code.edited()


def _device_pass(text: str) -> bytes:
    """Return assembly that holds the kernels and shares no name with the host's object.

    -fwhole-program makes every name private and drops what no kernel reaches. The constructors of
    the host's variables must not run a second time, so they are taken off the list.
    """
    assembly = toolchain.compile_unit(text, True, ["-S", "-fwhole-program"])
    return _HOST_CONSTRUCTOR.sub(rb"\1", assembly)
