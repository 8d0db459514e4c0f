"""Time attention's options, awkward products, and the variants that cards before Hopper get.

python benchmarks/chosen_cases.py benchmarks/results/chosen.json
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from passes import job
from saving import save
from sharing import in_processes
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

import opkiln
from opkiln.ops.attention.flex import flex
from opkiln.workbench.measure import timing

DEVICE = torch.device("cuda", 0)
LONG = (2, 16, 8192, 128)
Function = Callable[..., Tensor]


class Case(NamedTuple):
    title: str
    shapes: list[tuple[int, ...]]
    ours: Function
    peers: dict[str, Function]
    backward: bool = False
    dtype: torch.dtype = torch.bfloat16
    is_random: bool = False  # Then the results cannot be compared.


def pytorch_attention(backend: SDPBackend, *tensors: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*tensors, **options)


cudnn = partial(pytorch_attention, SDPBackend.CUDNN_ATTENTION)
flash = partial(pytorch_attention, SDPBackend.FLASH_ATTENTION)
efficient = partial(pytorch_attention, SDPBackend.EFFICIENT_ATTENTION)


def cases() -> Iterator[Case]:
    options: dict[str, Any] = {"is_causal": True, "dropout_p": 0.1}
    peers: dict[str, Function] = {
        "cuDNN": partial(cudnn, **options),
        "flash": partial(flash, **options),
    }
    for backward in (False, True):
        title, ours = (
            "attention 8x12x1024x64 causal, dropout 0.1",
            partial(opkiln.attention, **options),
        )
        yield Case(title, [(8, 12, 1024, 64)] * 3, ours, peers, backward, is_random=True)

    # cuDNN takes a window or lengths only as a mask.
    places = torch.arange(LONG[2], device=DEVICE)
    for size in (512, 2048):
        mask = (places <= places[:, None]) & (places > places[:, None] - size)
        ours = partial(opkiln.attention, window=(size - 1, 0))
        title = f"attention 2x16x8192x128, a window of {size}"
        peers = {"FlexAttention": partial(flex, flex_attention, window=(size - 1, 0))}
        yield Case(title, [LONG] * 3, ours, peers | {"cuDNN": partial(cudnn, attn_mask=mask)})
    for length in (2048, 8192):
        ours = partial(opkiln.attention, key_lengths=torch.full(LONG[:1], length, device=DEVICE))
        title, mask = f"attention 2x16x8192x128, key lengths of {length}", places[None] < length
        peers = {"FlexAttention": partial(flex, flex_attention, length=length)}
        yield Case(title, [LONG] * 3, ours, peers | {"cuDNN": partial(cudnn, attn_mask=mask)})

    for backward in (False, True):
        peers, shapes = {"PyTorch": F.scaled_dot_product_attention}, [(4, 8, 2048, 256)] * 3
        title = "attention float32 4x8x2048x256"
        yield Case(title, shapes, opkiln.attention, peers, backward, torch.float32)
    for m, k, n in ((4097, 4093, 4099), (3000, 3000, 3000)):
        peers = {"cuBLAS": torch.matmul, "torch.compile": torch.compile(torch.mm, dynamic=False)}
        yield Case(f"matmul {m}x{k}x{n}", [(m, k), (k, n)], opkiln.matmul, peers)

    ours = partial(opkiln.matmul, variant="mma")
    yield Case("matmul 4096x4096x4096, `mma`", [(4096, 4096)] * 2, ours, {"cuBLAS": torch.matmul})
    ours = partial(opkiln.attention, variant="mma")
    yield Case("attention 2x16x8192x128, `mma`", [LONG] * 3, ours, {"flash": flash})


def jobs(case: Case) -> list[Callable[[], tuple[Tensor, ...]]]:
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=case.dtype, device=DEVICE) for shape in case.shapes]
    return [job(f, inputs, case.backward, case.dtype) for f in (case.ours, *case.peers.values())]


def check(number: int) -> None:
    case = list(cases())[number]
    ours, theirs, *_ = (each() for each in jobs(case))
    allowed = 1e-4 if case.dtype == torch.float32 else 2e-2
    for a, b in zip(ours, theirs, strict=True):
        if not case.is_random and not (a - b).norm() <= allowed * b.norm():
            raise AssertionError(f"{case.title} differs from its peer")


def time(number: int, _: None) -> dict[str, Any]:
    case = list(cases())[number]
    ours, *peers = (each.median for each in timing.on_device(jobs(case), DEVICE, rounds=21))
    title = case.title + ", with backward" * case.backward
    return {"title": title, "us": ours, "peers": dict(zip(case.peers, peers, strict=True))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file
    results = in_processes(check, time, range(len(list(cases()))))
    for row in results:
        peers = ", ".join(f"{name} {us:.1f}" for name, us in row["peers"].items())
        print(f"{row['title']}: {row['us']:.1f} us; {peers}")
    save(file, DEVICE, results=results)


if __name__ == "__main__":
    main()
