"""Names that an earlier release used. Tuning files and callers' `variant=` may still hold them."""

from collections.abc import Mapping

_OPERATORS = {"linear_grad": "gelu_grad"}
# (forward operator, backend, old name) -> new name
_VARIANTS = {
    ("matmul", "cuda", "split"): "bf16x3",
    ("linear", "cuda", "split"): "bf16x3",
    ("attention", "cuda", "thirds"): "bf16x3",
    ("attention", "cuda", "split"): "tf32x3",
    ("rms_norm", "cuda", "held"): "block",
}
_PARAMETERS = {
    ("softmax", "cuda", "held"): "vectors_each",
    ("rms_norm", "cuda", "held"): "vectors_each",
}
_UNUSED_PARAMETERS = {("rms_norm", "cuda", "resident")}  # Only the gradient ever read this one.


def operator(name: str) -> str:
    return _OPERATORS.get(name, name)


def variant(op: str, backend: str, name: str) -> str:
    return _VARIANTS.get((_forward(op), backend, name), name)


def parameters(op: str, backend: str, values: Mapping[str, int]) -> dict[str, int]:
    return {
        _PARAMETERS.get((_forward(op), backend, name), name): value
        for name, value in values.items()
        if (op, backend, name) not in _UNUSED_PARAMETERS
    }


def _forward(op: str) -> str:
    """Reduce an operator's name to its family's: `attention_grad.mask` gives `attention`."""
    return op.partition(".")[0].removesuffix("_grad")
