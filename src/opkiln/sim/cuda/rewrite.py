"""Turn preprocessed CUDA C++ into C++, keeping every line number.

include/opkiln_sim/kernel.h defines what the rewritten code calls.
"""

import enum
import re
from collections.abc import Iterator
from itertools import pairwise, takewhile

from opkiln.sim.cuda.arithmetic import rewrite_arithmetic
from opkiln.sim.cuda.cards import DEFAULT_ARCH
from opkiln.sim.cuda.ptx.lower import lower_assembly
from opkiln.sim.launches import move_body, rewrite_launches
from opkiln.sim.tokens import ASM_KEYWORDS, Code

# crt/host_defines.h turns __device__, __constant__ and __managed__ into this word.
_DEVICE = "__oksim_device__"
_WORTH_READING = re.compile(
    r'__global__|__shared__|<<<|asm_*\s*\w*\s*\(\s*"(?!\w*" ?[")])'
    rf"|{_DEVICE}(?:(?!operator|constexpr)[^;(){{}}=[])*[;=[]"
)
_ATTRIBUTES = ("__attribute__", "alignas")
_KERNEL_ATTRIBUTES = ("__launch_bounds__", "__cluster_dims__", "__maxnreg__")
_TAKE_BRACKETS = (*_KERNEL_ATTRIBUTES, *_ATTRIBUTES, "noexcept")
_DYNAMIC = 'asm("oksim_dynamic_shared")'


class Side(enum.Enum):
    """Which build of a file is being made: the host's, or one of the device's two."""

    HOST = enum.auto()
    UNCHECKED = enum.auto()
    CHECKED = enum.auto()


def read_code(preprocessed: str) -> Code:
    """Read the user's tokens, and those of the system headers that have something to rewrite."""
    return Code(preprocessed, _WORTH_READING)


def rewrite(code: Code, side: Side, arch: int = DEFAULT_ARCH, is_users: bool = False) -> str:
    """With `is_users`, casts and shifts get a GPU's results too."""
    if is_users and side != Side.HOST:
        for opening in _device_bodies(code):
            rewrite_arithmetic(code, opening)
    lower_assembly(code, arch)
    for keyword, _ in _device_variables(code):
        code.replace(keyword, "__attribute__((used))")  # The other build may be its only user.
    # When checking, shared variables lie so far apart that an overrun cannot land in the next.
    _rewrite_shared_variables(code, 65536 if side == Side.CHECKED else 1024)
    for at in code.find("__global__"):
        _rewrite_kernel(code, at, side)
    rewrite_launches(code, "oksim::configure")
    return code.edited().replace(_DEVICE, "")


def variables_in(code: Code) -> set[str]:
    """Return the names of the __device__, __constant__ and __managed__ variables."""
    return {name for _, names in _device_variables(code) for name in names}


def spins_on_volatile(code: Code) -> bool:
    """Tell whether the user's code might wait for another thread by plain loads."""
    places = code.find("volatile") + code.find("__ldcv")
    return any(code.is_users(at) and code[at - 1] not in ASM_KEYWORDS for at in places)


def _device_bodies(code: Code) -> Iterator[int]:
    """Yield the opening brace of each outermost function of the user's that runs on the device."""
    end = -1
    for keyword in sorted(code.find(_DEVICE) + code.find("__global__")):
        if keyword > end and code.is_users(keyword):
            at = next((at for at in code.walk(keyword) if code[at] in (";", "{", "}")), keyword)
            if code[at] == "{" and code[at - 1] != "=":
                end = code.partner(at)
                yield at


def _device_variables(code: Code) -> Iterator[tuple[int, list[str]]]:
    """Yield the keyword of each declaration of variables on the device, and their names."""
    for keyword in code.find(_DEVICE):
        if code[keyword - 1] != "]" and (names := _variable_names(code, keyword)):
            yield keyword, names


def _variable_names(code: Code, keyword: int) -> list[str]:
    names, depth, has_name = [], 0, False
    for at in code.walk(code.start_of_declaration(keyword)):
        word, before = code[at], code[at - 1]
        if not has_name:
            depth += (word == "<") - (word == ">")
        if word in ("constexpr", "operator", "__shared__", "}") or (
            word == "(" and before == "operator"
        ):
            break
        if depth or at < keyword or before in (*_ATTRIBUTES, "decltype"):
            continue
        if word == "(" and not has_name:
            if code[at + 1] != "*" or before == "(":  # This is a function, and no pointer to one.
                break
            inside = filter(str.isidentifier, code.words[at : code.partner(at)])
            names.append(next((word for word in inside if word != "const"), ""))
            has_name = True
        elif word in ("[", "=", "{", ",", ";") and not has_name and before.isidentifier():
            names.append(before)
            has_name = True
        if word == ";":
            return names
        has_name = has_name and word != ","
    return []


def _rewrite_kernel(code: Code, keyword: int, side: Side) -> None:
    """Move a kernel's body into a lambda, which the simulator calls once for each thread."""
    # Kernels are told apart by address, so none may be inlined, cloned or merged with its twin.
    # The device's build must also keep a kernel that only the host's build launches, as in Thrust.
    code.replace(keyword, f"__attribute__((noinline, noipa{', used' * (side != Side.HOST)}))")
    given, parameters = {"__launch_bounds__": "()", "__cluster_dims__": "(0, 0, 0)"}, 0
    for at in code.walk(code.start_of_declaration(keyword)):
        if code[at] in _KERNEL_ATTRIBUTES:
            code.replace(at, "")
            given[code[at]] = code.cut(at + 1, code.partner(at + 1))
        elif code[at] == "(" and code[at - 1] not in _TAKE_BRACKETS:
            parameters = at
        elif code[at] == ";":
            return
        elif code[at] == "{" and at > keyword:
            if parameters < keyword:
                raise code.error(keyword, "a kernel needs a list of parameters")
            if side == Side.HOST:
                return move_body(code, at, "oksim::Stub()")
            traits = (
                f"oksim::launch_bounds{given['__launch_bounds__']}, "
                f"::dim3{given['__cluster_dims__']}, "
                f"oksim::Caller<void({_parameter_types(code, parameters)})>::call"
            )
            code.surround(
                at, after=f"static constexpr oksim::KernelTraits oksim_traits{{{traits}}};"
            )
            return move_body(
                code, at, "oksim_traits", "oksim::reach_end();" * (side == Side.CHECKED)
            )


def _parameter_types(code: Code, opening: int) -> str:
    """Spell a kernel's parameters for use inside its body, where their names may hide types."""
    groups: list[list[int]] = [[]]
    depth, is_default = 0, False
    for at in takewhile(lambda at: code[at] != ")", code.walk(opening + 1)):
        depth += (code[at] == "<") - (code[at] == ">")
        if code[at] == "," and depth <= 0:
            groups.append([])
            depth, is_default = 0, False
        elif not (is_default := is_default or (code[at] == "=" and depth == 0)):
            groups[-1] += range(at, (code.partner(at) if code[at] in "([{" else at) + 1)
    names = {code[group[-1]] for group in groups if len(group) > 1} - {"*", "&", "]", ")", ">"}
    return ", ".join(
        f"decltype({code[group[-1]]})"
        if code[group[-1]] in names and any(code[at] in names for at in group[:-1])
        else code.spelled(group[0], group[-1])
        for group in groups
        if group
    )


def _rewrite_shared_variables(code: Code, alignment: int) -> None:
    needs_buffer = True
    for keyword in code.find("__shared__"):
        externs, parts = _shared_declaration(code, keyword)
        if not externs:
            code.replace(keyword, f"__attribute__((aligned({alignment}))) thread_local")
        elif code.is_in_function_or_class(keyword):
            # `extern __shared__ float tile[];` becomes a reference to the launch's dynamic memory.
            code.replace(keyword, "")
            code.replace(externs[0], "")
            for name, end in _declarators(code, parts):
                code.surround(name, "(&", ")")
                code.surround(end, before=" = oksim::DynamicShared{}")
        else:
            # Outside a function it becomes one more name of a buffer, which the runtime then uses.
            code.replace(keyword, "__thread")
            for _, end in _declarators(code, parts):
                code.surround(end, before=f" {_DYNAMIC}")
            if needs_buffer:
                attributes = f"__attribute__((weak, used, aligned({alignment})))"
                buffer = f" __thread char oksim_buffer[256 << 10] {_DYNAMIC} {attributes};"
                code.surround(parts[-1], after=buffer)
            needs_buffer = False


def _declarators(code: Code, parts: list[int]) -> Iterator[tuple[int, int]]:
    """Yield the position of each name that is declared, and of the comma or semicolon after it."""
    words = [at for at in parts if code[at] not in (*_ATTRIBUTES, "(", "[")]
    depth = 0
    for name, after in pairwise(words):
        depth += (code[name] == "<") - (code[name] == ">")
        if depth == 0 and code[after] in (",", ";"):
            yield name, after


def _shared_declaration(code: Code, keyword: int) -> tuple[list[int], list[int]]:
    """Drop a declaration's attributes. Return where it says extern, and where its tokens are."""
    parts = []
    for at in code.walk(code.start_of_declaration(keyword)):
        parts.append(at)
        if code[at] == ";":
            break
        if code[at] == "=":
            raise code.error(at, "a __shared__ variable cannot have an initializer")
    # The variable's own alignment is always less than the one that it is given here.
    for at in parts:
        if code[at] in _ATTRIBUTES:
            code.cut(at, code.partner(at + 1))
    return [at for at in parts if code[at] == "extern"], parts
