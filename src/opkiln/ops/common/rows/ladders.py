"""The variants of a row operator, on every backend."""

from opkiln.core.registry import Variant
from opkiln.ops.common.rows import Describe, Rule, bang, cpu, cuda, triton


def ladders(rule: Rule, describe: Describe, naive: str) -> dict[str, list[Variant]]:
    """Make the variants for `register`. `naive` is the kernel in the rule's naive.cu."""
    by_backend = {
        "cuda": [*cuda.variants(rule, describe), cuda.naive(naive, describe)],
        "cpu": cpu.variants(describe),
        "triton": triton.variants(describe),
    }
    if (rule.folder / "rules.mlu").exists():
        by_backend["bang"] = bang.variants(describe)
    return by_backend
