"""Time the three products of real models' linear layers on a GPU, beside cuBLAS.

python benchmarks/linear_layers.py benchmarks/results/linear-h100.json
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from saving import save
from sharing import in_processes
from torch import Tensor

import opkiln as ok
from opkiln.core.dtypes import dtype_name
from opkiln.core.samples import Samples
from opkiln.ops.matmul import MATMUL
from opkiln.workbench.measure import timing
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import mismatch

DEVICE = torch.device("cuda", 0)
# These are the (inputs, outputs) of the layers inside a block.
LAYERS = {
    "GPT-2 and BERT-base": [(768, 2304), (768, 768), (768, 3072), (3072, 768)],
    "Llama-3-8B": [(4096, 4096), (4096, 1024), (4096, 14336), (14336, 4096)],
}
TOKENS = {torch.bfloat16: (1, 64, 2048, 8192), torch.float32: (2048, 8192)}


class Task(NamedTuple):
    dtype: torch.dtype
    model: str
    tokens: int
    layer: tuple[int, int]
    product: str  # "forward", or the gradient of the "input" or of the "weight"


def factors(task: Task) -> tuple[Tensor, Tensor]:
    random, (k, n) = Samples.seeded(task.dtype, DEVICE).random, task.layer
    x, weight, grad = random(task.tokens, k), random(n, k), random(task.tokens, n)
    return {"forward": (x, weight.T), "input": (grad, weight), "weight": (grad.T, x)}[task.product]


def check(task: Task) -> None:
    pair = factors(task)
    if problem := mismatch(ok.matmul(*pair), *oracle.expected_outputs(MATMUL, pair)):
        raise AssertionError(f"{task} is wrong: {problem}")


def time(task: Task, _: None) -> dict[str, Any]:
    pair = factors(task)
    jobs = [partial(function, *pair) for function in (ok.matmul, torch.matmul)]
    ours, cublas = (each.median for each in timing.measure(jobs, DEVICE))
    return {**task._asdict(), "dtype": dtype_name(task.dtype), "us": ours, "cublas_us": cublas}


if __name__ == "__main__":
    tasks = [
        Task(dtype, model, tokens, layer, product)
        for dtype, counts in TOKENS.items()
        for model, layers in LAYERS.items()
        for tokens in counts
        for layer in layers
        for product in ("forward", "input", "weight")
    ]
    save(Path(sys.argv[1]), DEVICE, results=in_processes(check, time, tasks))
