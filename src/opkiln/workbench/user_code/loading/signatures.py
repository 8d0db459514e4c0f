"""Read the functions that a CUDA or BANG C file defines: their names, kinds and parameters."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from opkiln.core.cache import cached
from opkiln.core.errors import CompileError
from opkiln.core.host_compiler import find_compiler
from opkiln.sim.lines import Line
from opkiln.sim.staging import Program, stage, staged_text
from opkiln.sim.tokens import Code
from opkiln.sim.toolchain import scratch_folder

_DTYPES = {
    name: dtype
    for dtype, names in {
        torch.float32: "float",
        torch.float64: "double",
        torch.float16: "half, __half, __nv_half, _Float16, Half",
        torch.bfloat16: "__nv_bfloat16, nv_bfloat16, bfloat16_t, BFloat16",
        torch.bool: "bool",
        torch.int8: "char, int8_t",
        torch.uint8: "unsigned char, uint8_t, uchar",
        torch.int16: "short, int16_t",
        torch.uint16: "unsigned short, uint16_t, ushort",
        torch.int32: "int, int32_t",
        torch.uint32: "unsigned, uint32_t, uint",
        torch.int64: "long, int64_t, ssize_t, ptrdiff_t, intptr_t, longlong",
        torch.uint64: "unsigned long, uint64_t, size_t, uintptr_t, ulong, ulonglong",
    }.items()
    for name in names.split(", ")
}
_BUILT_IN = frozenset({"unsigned", "signed", "char", "short", "int", "long", "float", "double"})
_QUALIFIERS = frozenset({"const", "volatile", "__restrict__", "__restrict", "__grid_constant__"})
_ATTRIBUTES = frozenset(
    {"__attribute__", "__launch_bounds__", "__cluster_dims__", "__declspec", "alignas", "noexcept"}
)
_ERROR = re.compile(r"^[ \t]*#[ \t]*error\b.*", re.MULTILINE)
_KERNEL = frozenset({"__global__", "__mlu_entry__", "__mlu_global__"})
_DEVICE = frozenset({"__device__", "__mlu_func__", "__mlu_device__"})
_MOST_SCOPES = 255  # g++ has the same limit.
_LOCAL = frozenset({"static", "inline", "__forceinline__", "constexpr"})


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # The type is spelled as in the source.
    # This is the dtype of the number or of what is pointed to, and None for any other type.
    dtype: torch.dtype | None
    pointer: bool

    def __str__(self) -> str:
        return f"{self.type} {self.name}".strip()

    @property
    def cast(self) -> str:
        """Return the C++ that gives an address, an integer or a double the parameter's type."""
        is_narrow = not self.pointer and self.dtype in (torch.float16, torch.bfloat16)
        return f"({self.type}){'(float)' if is_narrow else ''}"


@dataclass(frozen=True)
class FunctionDefinition:
    name: str
    scope: str  # its namespaces, each followed by ::
    kind: str  # "kernel", "device" or "host"
    parameters: tuple[Parameter, ...]
    result: torch.dtype | None  # None unless it returns a number
    is_template: bool
    start: Line
    last_line: int
    template_parameters: tuple[tuple[str, str], ...] = ()  # Each has its default value, if any.

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})"

    def holds(self, file: str, line: int) -> bool:
        return file == self.start.file and self.start.number <= line <= self.last_line


class PreprocessedSource(Code):
    """The tokens of a user's own files, with macros expanded and no system header read."""

    @staticmethod
    def of(program: Program) -> "PreprocessedSource":
        key = [staged_text(program), program.path.suffix, find_compiler().identity]
        return PreprocessedSource(
            cached("load", key, lambda: _preprocessed(program).encode()).decode()
        )


def _preprocessed(program: Program) -> str:
    with scratch_folder() as folder:
        main = stage(program, folder, lambda _: "")
        # An #error may only be missing a system header's macro. The real build will say.
        for staged in folder.iterdir():
            staged.write_text(_ERROR.sub("", staged.read_text("utf-8")), "utf-8")
        macro = "__BANG__" if program.path.suffix.lower() == ".mlu" else "__CUDACC__"
        try:
            return find_compiler().run(
                ["-E", "-std=c++17", "-w", "-nostdinc", f"-D{macro}", "-x", "c++", str(main)]
            )
        except CompileError as error:
            raise CompileError(str(error).partition("\n")[2].strip()) from None


def loops_of(source: PreprocessedSource) -> list[tuple[Line, int]]:
    """Return where each `for` and `while` loop starts, and its last line."""

    def end_of_statement(at: int) -> int:
        return next((p for p in source.walk(at) if source[p] in (";", "{", "}")), at)

    loops = []
    for at in source.find("for", "(") + source.find("while", "("):
        end = end_of_statement(source.partner(at + 1) + 1)
        end = source.partner(end) if source[end] == "{" else end
        loops.append((source.place(at), source.place(min(end, len(source.words) - 1)).number))
    return sorted(loops)


def parameters_of(text: str) -> tuple[Parameter, ...]:
    """Parse a parameter list such as `const float* x, int n`."""
    return _parameters(PreprocessedSource(f'# 1 "list"\n({text})'), 0, {})


def functions_of(source: PreprocessedSource) -> list[FunctionDefinition]:
    """Return the functions that are defined outside any class, in order.

    An unpaired bracket raises CompileError.
    """
    functions: list[FunctionDefinition] = []
    aliases: dict[str, list[str]] = {}
    for scope, parts in _declarations(source):
        words = [source[at] for at in parts]
        if words[-1] == ";":
            _note_alias(words[:-1], aliases)
            continue
        name = _name_of_function(words)
        if name is None or "::" in words[name - 1 : name]:
            continue
        before = set(words[:name])
        result = [word for word in words[:name] if word not in {"extern", '"C"', *_LOCAL}]
        returned = _parameter([*result, "result"], aliases)
        functions.append(
            FunctionDefinition(
                words[name],
                scope,
                "kernel" if before & _KERNEL else "device" if before & _DEVICE else "host",
                _parameters(source, parts[name + 1], aliases),
                None if returned.pointer else returned.dtype,
                "template" in before,
                source.place(parts[name]),
                source.place(source.partner(parts[-1])).number,
                _template_parameters(words[:name]),
            )
        )
    return functions


def instantiated(template: FunctionDefinition, arguments: str) -> FunctionDefinition:
    """Return the template with these arguments, which are spelled as between its < and >."""
    given = _split(re.findall(r"\w+|::|\S", arguments))
    values = dict(template.template_parameters)
    values.update(zip(list(values), map(" ".join, given), strict=False))
    texts = (
        re.sub(r"\w+", lambda m: values.get(m[0]) or m[0], p.type) for p in template.parameters
    )
    parameters = [
        replace(parameters_of(f"{text} x")[0], name=old.name) if text != old.type else old
        for text, old in zip(texts, template.parameters, strict=True)
    ]
    name = f"{template.name}<{arguments}>"
    return replace(template, name=name, parameters=tuple(parameters), is_template=False)


def _template_parameters(heading: list[str]) -> tuple[tuple[str, str], ...]:
    groups = _split(heading[2:]) if heading[:2] == ["template", "<"] else []
    ends = ((words, [*words, "="].index("=")) for words in groups if words)
    return tuple((words[end - 1], " ".join(words[end + 1 :])) for words, end in ends)


def _split(words: list[str]) -> list[list[str]]:
    """Split at the commas outside angle brackets, up to a > that closes nothing."""
    groups: list[list[str]] = [[]]
    depth = 0
    for word in words:
        if (depth := depth + (word == "<") - (word == ">")) < 0:
            break
        groups.append([]) if word == "," and not depth else groups[-1].append(word)
    return groups


def _declarations(source: PreprocessedSource) -> Iterator[tuple[str, list[int]]]:
    """Yield each declaration's namespaces, and its tokens outside brackets up to its `;` or `{`."""
    scopes: list[str] = []
    parts: list[int] = []
    at = 0
    while word := source[at]:
        if word == "}":
            scopes, parts = scopes[:-1], []
        elif word == "{" and (scope := _scope_opened([source[part] for part in parts])) is not None:
            if len(scopes) == _MOST_SCOPES:
                raise source.error(at, f"more than {_MOST_SCOPES} namespaces are nested here")
            scopes, parts = [*scopes, scope], []
        else:
            parts.append(at)
            if word in (";", "{"):
                yield "".join(scopes), parts
                parts = []
            if word in ("(", "[", "{"):
                at = source.partner(at)
        at += 1


def _scope_opened(words: list[str]) -> str | None:
    if "namespace" in words[:2]:
        name = "".join(words[words.index("namespace") + 1 :])
        return name and f"{name}::"
    return "" if words in (["extern", '"C"'], ["extern", '"C++"']) else None


def _name_of_function(words: list[str]) -> int | None:
    depth = 0
    for at, word in enumerate(words):
        depth += (word == "<") - (word == ">")
        if word == "operator" or (word == "=" and not depth):
            break
        if at and not depth and word == "(" and words[at - 1] not in _ATTRIBUTES:
            return at - 1 if words[at - 1].isidentifier() else None
    return None


def _note_alias(words: list[str], aliases: dict[str, list[str]]) -> None:
    if words[:1] == ["typedef"]:
        aliases[words[-1]] = _expanded(words[1:-1], aliases)
    elif words[:1] == ["using"] and words[2:3] == ["="]:
        aliases[words[1]] = _expanded(words[3:], aliases)


def _expanded(words: Sequence[str], aliases: Mapping[str, list[str]]) -> list[str]:
    # No known type has more words. Without the cut, aliases of aliases could grow exponentially.
    return [part for word in words for part in aliases.get(word, [word])][:16]


def _parameters(
    source: PreprocessedSource, opening: int, aliases: Mapping[str, list[str]]
) -> tuple[Parameter, ...]:
    groups: list[list[str]] = [[]]
    depth = 0
    for at in source.walk(opening + 1):
        word = source[at]
        depth += (word == "<") - (word == ">")
        if word == ")":
            break
        if word == "," and depth <= 0:
            groups.append([])
        else:
            groups[-1].append(word)
    return tuple(_parameter(words, aliases) for words in groups if words not in ([], ["void"]))


def _parameter(words: list[str], aliases: Mapping[str, list[str]]) -> Parameter:
    with contextlib.suppress(ValueError):
        words = words[: words.index("=")]
    words = [word for word in words if word == "const" or word not in _QUALIFIERS]
    arrays = words.count("[")
    words = [word for word in words if word != "["]
    named = len([word for word in words if word != "const"]) > 1 and words[-2] != "::"
    named = named and words[-1].isidentifier() and words[-1] not in {"const", *_BUILT_IN}
    name = words.pop() if named else ""
    words += ["*"] * arrays
    spelled = re.sub(r" (?=[*&<>,]|::)|(?<=::) |(?<=<) ", "", " ".join(words))

    words = _expanded(words, aliases)
    stars = words.count("*")
    target = words[: words.index("*")] if stars else words
    plain = [word for word in target if word not in ("const", "signed", "std", "at", "::")]
    if len(plain) > 1:
        plain = [word for word in plain if word != "int"]
    key = " ".join(sorted(set(plain), key=lambda word: word != "unsigned"))
    # A pointer to float4 or half2 is handed a tensor of its elements.
    vector = key[:-1] if stars and key.endswith(("2", "3", "4")) else ""
    dtype = _DTYPES.get(key, _DTYPES.get(vector)) if stars < 2 else None
    return Parameter(name, spelled, dtype, stars > 0)
