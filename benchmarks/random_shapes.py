"""Check and time seeded random cases beside eager PyTorch, and print each group's ratios.

python benchmarks/random_shapes.py --seed 101 benchmarks/results/shapes.json
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import passes
import torch
from drawn_cases import GROUPS, Case, draw
from saving import save
from sharing import in_processes
from torch import Tensor

from opkiln.core.dtypes import dtype_name
from opkiln.workbench.measure import timing

DEVICE = torch.device("cuda", 0)


def inputs_of(case: Case) -> tuple[Tensor, ...]:
    generator = torch.Generator(DEVICE).manual_seed(0)
    return case.inputs(
        lambda *shape: torch.randn(shape, generator=generator, dtype=case.dtype, device=DEVICE)
    )


def job(
    case: Case, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]
) -> Callable[[], tuple[Tensor, ...]]:
    return passes.job(function, inputs, case.backward, case.dtype)


def check(task: tuple[str, int, int]) -> bool:
    """Tell whether our error, against a wider dtype, is at most twice PyTorch's and one unit."""
    case = draw(*task)
    inputs, wide = inputs_of(case), torch.float32 if case.dtype.itemsize == 2 else torch.float64

    def reference(*tensors: Tensor) -> Tensor:
        if tensors[0].dim() == 4:  # Only with equal heads does wide attention fit in memory.
            group = tensors[0].shape[1] // tensors[1].shape[1]
            tensors = (
                tensors[0],
                *(x.repeat_interleave(group, 1) for x in tensors[1:3]),
                *tensors[3:],
            )
        return case.eager(*tensors)

    exact = job(
        case, reference, tuple(x.to(wide) if x.is_floating_point() else x for x in inputs)
    )()
    ours, theirs = (job(case, function, inputs)() for function in (case.ours, case.eager))
    unit = torch.finfo(case.dtype).eps
    return all(
        (a - x).norm() <= 2 * (b - x).norm() + unit * x.norm()
        for a, b, x in zip(ours, theirs, exact, strict=True)
    )


def time(task: tuple[str, int, int], is_right: bool) -> dict[str, Any]:
    case = draw(*task)
    inputs = inputs_of(case)
    ours, eager = timing.on_device([job(case, f, inputs) for f in (case.ours, case.eager)], DEVICE)
    title = f"{dtype_name(case.dtype)} {case.title}" + ", with backward" * case.backward
    times = {"us": ours.median, "eager_us": eager.median}
    return {"group": task[0], "title": title, "is_right": is_right, **times}


def report(results: list[dict[str, Any]]) -> None:
    for group, rows in itertools.groupby(results, key=lambda row: row["group"]):
        ranked = sorted(rows, key=lambda row: (row["is_right"], row["eager_us"] / row["us"]))
        ratios = [row["eager_us"] / row["us"] for row in ranked]
        print(f"{group}: mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
        for row, ratio in zip(ranked[:3], ratios, strict=False):
            verdict = "" if row["is_right"] else "  WRONG"
            print(f"  {ratio:5.2f} {row['us']:9.1f} us  {row['title']}{verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=40, help="in each group")
    parser.add_argument("--group", action="append", choices=GROUPS)
    options = parser.parse_args()
    tasks = list(itertools.product(options.group or GROUPS, [options.seed], range(options.cases)))
    results = in_processes(check, time, tasks)
    report(results)
    save(options.file, DEVICE, seed=options.seed, results=results)
    if not all(row["is_right"] for row in results):
        parser.exit(1, "some results are wrong\n")


if __name__ == "__main__":
    main()
