"""Time attention on a GPU over lengths and head sizes, beside each of PyTorch's backends.

python benchmarks/attention_sweep.py results.json
"""

import itertools
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import opkiln as ok
from opkiln.core.cache import write_atomically
from opkiln.core.samples import Samples
from opkiln.ops.attention import PLAIN
from opkiln.workbench.measure import timing
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import first_mismatch

DEVICE = torch.device("cuda")
WIDTH = 2048  # heads x head size
# For each dtype: the tokens in a batch, the lengths that they are cut into, and the peers.
SWEEPS = {
    torch.bfloat16: (
        16384,
        (512, 1024, 2048, 4096, 8192, 16384),
        {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION},
    ),
    torch.float32: (4096, (512, 4096), {"efficient": SDPBackend.EFFICIENT_ATTENTION}),
}


def pytorch(backend: SDPBackend, *qkv: Tensor, is_causal: bool) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*qkv, is_causal=is_causal)


def passes(function: Callable[..., Tensor], qkv: list[Tensor], grad: Tensor) -> list[timing.Job]:
    leaves = [x.detach().requires_grad_() for x in qkv]
    backward = partial(torch.autograd.grad, function(*leaves), leaves, grad, retain_graph=True)
    return [partial(function, *qkv), backward]


def verify(jobs: list[Any], qkv: list[Tensor], grad: Tensor, is_causal: bool) -> None:
    """The last head of the batch, since all of them in float64 would take minutes."""
    arguments = (*(x[-1, -1] for x in qkv), None, is_causal, None, False)
    expected = oracle.expected_outputs(PLAIN.forward, arguments)
    expected += oracle.expected_gradients(PLAIN.forward, arguments, [grad[-1, -1]])
    if problem := first_mismatch([x[-1, -1] for x in (jobs[0](), *jobs[1]())], expected):
        sys.exit(f"attention of {tuple(grad.shape)}, causal {is_causal}, is wrong: {problem}")


def sweep(dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    tokens, lengths, peers = SWEEPS[dtype]
    samples = Samples.seeded(dtype, DEVICE)
    for size, is_causal, length in itertools.product((64, 128), (False, True), lengths):
        shape = (tokens // length, WIDTH // size, length, size)
        *qkv, grad = (samples.random(*shape) for _ in range(4))
        rivals = {"opkiln": ok.attention, **{n: partial(pytorch, b) for n, b in peers.items()}}
        jobs = [passes(partial(f, is_causal=is_causal), qkv, grad) for f in rivals.values()]
        verify(jobs[0], qkv, grad, is_causal)
        for backward, of_pass in enumerate(zip(*jobs, strict=True)):
            medians = (each.median for each in timing.measure(of_pass, DEVICE))
            what = {"dtype": str(dtype)[6:], "shape": shape, "causal": is_causal}
            yield {
                **what,
                "backward": bool(backward),
                "us": dict(zip(rivals, medians, strict=True)),
            }


def extra_bytes(length: int) -> int:
    """The most that a forward and a backward pass of 8 heads hold, beyond inputs and results."""
    samples = Samples.seeded(torch.bfloat16, DEVICE)
    *qkv, grad = (samples.random(1, 8, length, 128) for _ in range(4))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    passes(ok.attention, qkv, grad)[1]()
    return torch.cuda.max_memory_allocated() - before - 4 * grad.nbytes


def main(file: Path) -> None:
    saved = {
        "schema": 1,
        "device": torch.cuda.get_device_name(),
        "extra_bytes": {length: extra_bytes(length) for length in (8192, 81920)},
        "results": [row for dtype in SWEEPS for row in sweep(dtype)],
    }
    write_atomically(file, json.dumps(saved).encode() + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
