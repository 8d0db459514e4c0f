"""Resolve the names of conversions, of which BANG C has about a thousand, to two templates."""

import re
from collections.abc import Set

from opkiln.sim.tokens import Code

# The C++ type for each word in an intrinsic's name, the math library's and assembly's too.
TYPES = {
    **dict.fromkeys(("float", "f32"), "float"),
    **dict.fromkeys(("half", "f16"), "half"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16_t"),
    **{word: f"int{bits}_t" for bits in (8, 16, 32, 64) for word in (f"int{bits}", f"s{bits}")},
    **{word: f"uint{bits}_t" for bits in (8, 16, 32, 64) for word in (f"uint{bits}", f"u{bits}")},
    **{word: word for word in ("char", "short", "int")},
    **{f"u{word}": f"unsigned {word}" for word in ("char", "short", "int")},
}
_TYPE = "|".join(TYPES)
_NAME = re.compile(
    rf"(?P<family>__|__bang_|__cn_vector_cast_|__cn_scalar_cast_)(?P<source>{_TYPE})(?:2|_to_)"
    rf"(?P<result>{_TYPE})(?:_(?P<rounding>rn|tz|oz|up|dn|rd|rm))?"
)


def rewrite_conversions(code: Code, own_names: Set[str]) -> None:
    """Rewrite each conversion, unless the file declares one of that name itself."""
    for at, word in enumerate(code.words):
        if not word.startswith("__") or word in own_names or not (name := _NAME.fullmatch(word)):
            continue
        source, result = TYPES[name["source"]], TYPES[name["result"]]
        if source == result:
            continue
        # With no suffix a conversion rounds as C does.
        rounding = name["rounding"] or ("rn" if "float" in result or result == "half" else "tz")
        arguments = f"{result}, {source}, oksim::Round::{rounding}"
        if name["family"] in ("__", "__cn_scalar_cast_"):
            code.replace(at, f"oksim::converted<{arguments}>")
        else:
            code.replace(at, f'oksim::VectorConversion<{arguments}>{{"{word}"}}')
