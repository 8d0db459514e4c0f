"""Turn each on-chip variable into a typedef of its type, and a reference with its name.

`__nram__ float a[8];` becomes `typedef float t[8]; auto& a = oksim::OnChip<t>(...).variable;`.
"""

from collections.abc import Container

from opkiln.sim.tokens import Code

SPACES = {
    "__nram__": "kNram",
    "__wram__": "kWram",
    "__ldram__": "kLdram",
    "__mlu_shared__": "kSram",
}


def rewrite_variables(code: Code, in_functions: Container[int], arch: int, banks: int) -> None:
    is_extern_by_name: dict[str, bool] = {}  # of the variables outside functions
    for keyword, word in enumerate(code.words):
        if word not in SPACES:
            continue
        code.replace(keyword, "")
        if not (parts := _declaration_around(code, keyword)):
            continue
        is_extern, is_local = "extern" in map(code.__getitem__, parts), keyword in in_functions
        for at in parts:
            if code[at] in ("__attribute__", "alignas"):  # Every variable starts on a page anyway.
                code.cut(at, code.partner(at + 1))
            if code[at] in ("static", "extern"):
                code.replace(at, "")
        code.replace(keyword, "typedef")
        for declarator in _declarators(code, parts):
            name, reference = _reference(code, declarator, word, f"{banks}, {arch}", is_local)
            # Of an `extern` and its definition, whichever comes first makes the variable.
            if name in is_extern_by_name and (is_extern or is_extern_by_name[name] > is_local):
                continue
            code.surround(parts[-1], after=reference)
            if not is_local:
                is_extern_by_name[name] = is_extern


def _declaration_around(code: Code, keyword: int) -> list[int]:
    """Return the declaration's tokens, or none if the keyword only says where a pointer points."""
    start, parts = code.start_of_declaration(keyword), []
    for at in code.walk(start):
        parts.append(at)
        if code[at] in (";", ")", "}") or (code[at] == "{" and code[at - 1] == ")"):
            break
    is_variable = keyword in parts and code[parts[-1]] == ";"
    return parts if is_variable and code[start] not in ("typedef", "using") else []


def _declarators(code: Code, parts: list[int]) -> list[list[int]]:
    """Split a declaration's tokens into declarators, each ending with its comma or semicolon."""
    found: list[list[int]] = [[]]
    depth, has_value = 0, False
    for at in parts:
        found[-1].append(at)
        has_value = has_value or code[at] == "="
        depth += 0 if has_value else (code[at] == "<") - (code[at] == ">")
        if code[at] == "," and depth <= 0:
            found.append([])
            has_value = False
    return found


def _reference(
    code: Code, declarator: list[int], keyword: str, device: str, is_local: bool
) -> tuple[str, str]:
    """Make a declarator name a type. Return the variable's name, and the code that defines it."""
    end = next(at for at in declarator if code[at] in ("=", "{") or at == declarator[-1])
    names = [
        at
        for at in declarator
        if at < end and code[at].isidentifier() and code[at] not in ("__attribute__", "alignas")
    ]
    if not names:
        raise code.error(end, "cannot find the name of this on-chip variable")
    at = names[-1]
    name, kind = code[at], f"oksim_type_{at}"
    code.replace(at, kind)
    place = f'oksim::Declaration{{oksim::{SPACES[keyword]}, "{name}", {at}, {device}}}'
    value = ""
    if end != declarator[-1]:
        if keyword == "__mlu_shared__":
            raise code.error(end, "a __mlu_shared__ variable cannot have an initializer")
        value = f"{kind} oksim_value_{at} {code.cut(end, declarator[-1] - 1)};"
        place += f", &oksim_value_{at}"
    holder = f"oksim::OnChip<{f'decltype(oksim_value_{at})' if value else kind}>"
    if is_local:
        return name, f"{value} auto& {name} = {holder}({place}).variable;"
    # The priority lets it be made in the device's pass, which runs no plain constructor.
    made = f"{holder} oksim_holder_{at} __attribute__((init_priority(200))) ({place});"
    parts = (value, made, f"auto& [{name}] = oksim_holder_{at};")
    return name, " ".join(f"static {part}" for part in parts if part)
