"""Time attention on a GPU over lengths and head sizes, beside each of PyTorch's backends.

python benchmarks/attention_sweep.py benchmarks/results/attention-h100.json
"""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from chosen_cases import cudnn, efficient, flash
from saving import save
from sharing import in_processes
from torch import Tensor

import opkiln as ok
from opkiln.core.dtypes import dtype_name
from opkiln.core.samples import Samples
from opkiln.ops.attention import PLAIN
from opkiln.workbench.measure import timing
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import first_mismatch

DEVICE = torch.device("cuda", 0)
WIDTH = 2048  # heads x head size
# For each dtype: the tokens in a batch, the lengths that they are cut into, and the peers.
SWEEPS = {
    torch.bfloat16: (16384, (512, 1024, 2048, 4096, 8192, 16384), {"cudnn": cudnn, "flash": flash}),
    torch.float32: (4096, (512, 4096), {"efficient": efficient}),
}


class Task(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, int, int, int]
    causal: bool


def inputs_of(dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[list[Tensor], Tensor]:
    samples = Samples.seeded(dtype, DEVICE)
    return [samples.random(*shape) for _ in range(3)], samples.random(*shape)


def passes(
    function: Callable[..., Tensor], qkv: list[Tensor], grad: Tensor
) -> list[Callable[[], Any]]:
    leaves = [x.detach().requires_grad_() for x in qkv]
    backward = partial(torch.autograd.grad, function(*leaves), leaves, grad, retain_graph=True)
    return [partial(function, *qkv), backward]


def check(task: Task) -> None:
    """Check the last head of the batch, since all of them in float64 would take minutes."""
    qkv, grad = inputs_of(task.dtype, task.shape)
    forward, backward = passes(partial(ok.attention, is_causal=task.causal), qkv, grad)
    arguments = (*(x[-1, -1] for x in qkv), None, task.causal, None, False)
    expected = oracle.expected_outputs(PLAIN.forward, arguments)
    expected += oracle.expected_gradients(PLAIN.forward, arguments, [grad[-1, -1]])
    if problem := first_mismatch([x[-1, -1] for x in (forward(), *backward())], expected):
        raise AssertionError(f"{task} is wrong: {problem}")


def time(task: Task, _: None) -> list[dict[str, Any]]:
    rivals = {"opkiln": ok.attention, **SWEEPS[task.dtype][2]}
    inputs = inputs_of(task.dtype, task.shape)
    jobs = [passes(partial(f, is_causal=task.causal), *inputs) for f in rivals.values()]
    rows = []
    for backward, of_pass in enumerate(zip(*jobs, strict=True)):
        medians = (each.median for each in timing.measure(of_pass, DEVICE))
        times = {"backward": bool(backward), "us": dict(zip(rivals, medians, strict=True))}
        rows.append({**task._asdict(), "dtype": dtype_name(task.dtype), **times})
    return rows


def extra_bytes(length: int) -> int:
    """The most that a forward and a backward pass of 8 heads hold, beyond inputs and results."""
    qkv, grad = inputs_of(torch.bfloat16, (1, 8, length, 128))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    passes(ok.attention, qkv, grad)[1]()
    return torch.cuda.max_memory_allocated() - before - 4 * grad.nbytes


if __name__ == "__main__":
    tasks = [
        Task(dtype, (tokens // length, WIDTH // size, length, size), causal)
        for dtype, (tokens, lengths, _) in SWEEPS.items()
        for size, causal, length in itertools.product((64, 128), (False, True), lengths)
    ]
    memory = {length: extra_bytes(length) for length in (8192, 81920)}
    results = [row for rows in in_processes(check, time, tasks) for row in rows]
    save(Path(sys.argv[1]), DEVICE, extra_bytes=memory, results=results)
