"""Time the three products of real models' linear layers on a GPU, beside cuBLAS.

python benchmarks/linear_layers.py results.json
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch

import opkiln as ok
from opkiln.core.cache import write_atomically
from opkiln.core.samples import Samples
from opkiln.ops.matmul import MATMUL
from opkiln.workbench.measure import timing
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import mismatch

# (inputs, outputs) of the layers inside a block.
LAYERS = {
    "GPT-2 and BERT-base": [(768, 2304), (768, 768), (768, 3072), (3072, 768)],
    "Llama-3-8B": [(4096, 4096), (4096, 1024), (4096, 14336), (14336, 4096)],
}
TOKENS = {torch.bfloat16: (1, 64, 2048, 8192), torch.float32: (2048, 8192)}


def main(file: Path) -> None:
    device, rows = torch.device("cuda"), []
    for dtype, counts in TOKENS.items():
        samples = Samples.seeded(dtype, device)
        for model, layers in LAYERS.items():
            for tokens, (k, n) in ((tokens, layer) for tokens in counts for layer in layers):
                x, weight, grad = (
                    samples.random(tokens, k),
                    samples.random(n, k),
                    samples.random(tokens, n),
                )
                products = {
                    "forward": (x, weight.T),
                    "input": (grad, weight),
                    "weight": (grad.T, x),
                }
                for product, pair in products.items():
                    if problem := mismatch(
                        ok.matmul(*pair), *oracle.expected_outputs(MATMUL, pair)
                    ):
                        sys.exit(f"{product} of {tokens} x {k} x {n} is wrong: {problem}")
                    jobs = [partial(function, *pair) for function in (ok.matmul, torch.matmul)]
                    ours, cublas = (each.median for each in timing.measure(jobs, device))
                    what = {
                        "dtype": str(dtype)[6:],
                        "model": model,
                        "tokens": tokens,
                        "layer": [k, n],
                    }
                    rows.append({**what, "product": product, "us": ours, "cublas_us": cublas})
    saved = {"schema": 1, "device": torch.cuda.get_device_name(), "results": rows}
    write_atomically(file, json.dumps(saved).encode() + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
