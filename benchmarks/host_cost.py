"""Time what a call costs the calling thread, on every route, beside eager PyTorch.

python benchmarks/host_cost.py cuda benchmarks/results/host-h100.json
python benchmarks/host_cost.py cpu benchmarks/results/host-cpu.json
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from saving import save

import opkiln
from opkiln.dispatch import direct, native
from opkiln.workbench.support import selection

ROUNDS, CALLS = 41, 100  # So few calls never fill a GPU's queue.
EAGER = SimpleNamespace(add=torch.add, linear=F.linear, attention=F.scaled_dot_product_attention)
OURS = SimpleNamespace(add=opkiln.add, linear=opkiln.linear, attention=opkiln.attention)


class Route(NamedTuple):
    title: str
    call: Callable[[Any, int], object]  # takes the library, and a number that never repeats
    has_new_sizes: bool = False
    context: Callable[[], Any] = contextlib.nullcontext


def routes(device: torch.device) -> Iterator[Route]:
    narrow = torch.bfloat16 if device.type == "cuda" else torch.float32
    x, y = (torch.randn(16, device=device) for _ in range(2))
    leaf = x.clone().requires_grad_()
    yield Route("add(x, y)", lambda m, _: m.add(x, y))
    yield Route("add(x, x)", lambda m, _: m.add(x, x))
    yield Route("add(x, y, out=x)", lambda m, _: m.add(x, y, out=x))
    yield Route("add that needs a gradient", lambda m, _: m.add(leaf, y))
    yield Route("add in inference mode", lambda m, _: m.add(x, y), context=torch.inference_mode)

    count = ROUNDS * CALLS
    memory = torch.randn(2**16, device=device)
    shapes = [(2 + n % 16, 2 + n // 16 % 16, 2 + n // 256) for n in range(count)]
    blocks = [memory[: a * b * c].view(a, b, c) for a, b, c in shapes]
    yield Route("add, new sizes each call", lambda m, n: m.add(blocks[n], blocks[n]), True)

    width = 256 if device.type == "cuda" else 16
    wide = torch.randn(16, width, device=device), torch.randn(width, width, device=device)
    a, weight = (each.to(narrow) for each in wide)
    leaves = [each.clone().requires_grad_() for each in (a, weight)]
    parameter = torch.nn.Parameter(wide[1].clone())
    yield Route("linear, no bias", lambda m, _: m.linear(a, weight))
    yield Route(
        "linear and its backward", lambda m, _: torch.autograd.grad(m.linear(*leaves), leaves, a)
    )

    def autocast() -> Any:
        return torch.autocast(device.type, torch.bfloat16)

    def in_autocast(m: Any, _: int) -> object:
        with autocast():
            return m.linear(wide[0], parameter)

    yield Route("linear under autocast", lambda m, _: m.linear(*wide), context=autocast)
    yield Route("linear of a parameter, entering autocast each call", in_autocast)
    if device.type == "cpu":
        return

    # Sizes that change on every call are cut from one buffer, so that they cost no memory.
    memory = torch.randn(8 * 64 * (count + 128), device=device).to(narrow)
    rows = [memory[: (17 + n) * width].view(-1, width) for n in range(count)]
    yield Route("linear, a new row count each call", lambda m, n: m.linear(rows[n], weight), True)
    q = memory[: 32 * 64].view(1, 32, 1, 64)
    keys = [memory[: 8 * 64 * (128 + n)].view(1, 8, -1, 64) for n in range(count)]
    yield Route(
        "one-token attention, a new key length each call",
        lambda m, n: m.attention(q, keys[n], keys[n], enable_gqa=True),
        True,
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION),
    )


def microseconds(route: Route, libraries: list[Any], device: torch.device) -> list[float]:
    """Return medians. With new sizes return means, which include the time spent planning."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    samples: list[list[float]] = [[] for _ in libraries]
    call = route.call
    with route.context():
        for library in libraries:  # This compiles and loads every kernel.
            for number in range(ROUNDS * CALLS if route.has_new_sizes else CALLS):
                call(library, number)
        if route.has_new_sizes:
            direct.forget_plans()
            call(OURS, -1)  # An operator's very first call is measured by record.py.
        for first in range(0, ROUNDS * CALLS, CALLS):
            for at in sorted(range(len(libraries)), reverse=first // CALLS % 2 == 1):
                library = libraries[at]
                wait()
                start = time.perf_counter()
                for number in range(first, first + CALLS):
                    call(library, number)
                samples[at].append((time.perf_counter() - start) / CALLS * 1e6)
    return list(map(statistics.mean if route.has_new_sizes else statistics.median, samples))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["cuda", "cpu"])
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    device, results = selection.hardware_for(options.backend), []
    if reason := native.why_unavailable():
        parser.error(reason)
    for route in routes(device):
        eager, ours = microseconds(route, [EAGER, OURS], device)
        with native.switched_off():
            (python,) = microseconds(route, [OURS], device)
        results.append({"title": route.title, "eager_us": eager, "us": ours, "python_us": python})
        print(f"{route.title:52}{eager:8.2f}{ours:8.2f}{ours / eager:6.2f}{python:8.1f}")
    save(options.file, device, results=results)


if __name__ == "__main__":
    main()
