"""Fit the cost model that chooses the tiles of Hopper's products, and rewrite its costs.json.

python benchmarks/fit_costs.py measure timings.json    on a Hopper GPU
python benchmarks/fit_costs.py fit timings.json        anywhere, with SciPy
"""

import argparse
import functools
import itertools
import json
import random
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
from drawn_cases import WIDTHS, draw
from saving import save, write
from sharing import in_processes
from trials import trial

from opkiln.backends import runtime_for
from opkiln.backends.cuda.limits import largest_cluster
from opkiln.core.contract import Operator
from opkiln.dispatch import planning
from opkiln.ops.matmul import LINEAR, MATMUL
from opkiln.ops.matmul.cuda import costs, tiling
from opkiln.ops.matmul.cuda.staging import GemmBuilder
from opkiln.workbench.measure import timing

DEVICE = torch.device("cuda", 0)
SEED = 1  # random_shapes.py must report on another.
KINDS = {"forward": 90, "input gradient": 50, "weight gradient": 30, "batched": 110, "float32": 50}
KINDS["narrow weight gradient"] = 30
_MOST_TRIALS, _FEWEST_TRIALS, _MICROSECONDS_FOR_A_ROUND = 28, 4, 4000

Task = tuple[str, int]
Trials = tuple[costs.Traits, list[tiling.Tiling], list[Callable[..., Any]]]


def product(task: Task) -> tuple[Operator, tuple[Any, ...]]:
    """Return a random call of one kind. All 16-bit types take the same time."""
    kind, number = task
    if kind == "narrow weight gradient":  # Few tiles and many tokens, so k must be split.
        rng = random.Random(f"{SEED} {number}")
        tokens, widths = 64 * rng.randint(16, 512), rng.choices(WIDTHS[:12], k=2)
        grad, x = (torch.randn(tokens, n, dtype=torch.bfloat16, device=DEVICE) for n in widths)
        return MATMUL, (grad.T, x)
    group = {"batched": "batched matmul", "float32": "float32 linear"}.get(kind, "16-bit linear")
    dtype = torch.float32 if kind == "float32" else torch.bfloat16
    case = draw(group, SEED, number + 1000 * list(KINDS).index(kind))
    x, weight, *bias = case.inputs(lambda *shape: torch.randn(shape, dtype=dtype, device=DEVICE))
    if kind == "batched":
        return MATMUL, (x, weight)
    if "gradient" not in kind:
        return LINEAR, (x, weight, *bias, None)
    grad = torch.randn(len(x), len(weight), dtype=dtype, device=DEVICE)
    return MATMUL, (grad, weight) if kind == "input gradient" else (grad.T, x)


def trials(task: Task) -> Trials:
    """Take the tilings that today's model likes best, and as many others that it finds passable."""
    op, arguments = product(task)
    in_float32, target = task[0] == "float32", runtime_for("cuda", DEVICE).target
    variant = "bf16x3" if in_float32 else "hopper"
    with planning.recording() as records:
        trial(op, arguments, variant, {})
    plan = GemmBuilder(records[0].call)
    plan.align_operands()
    traits = tiling.traits_of(plan.product, target.processors)
    among = tiling.choices(traits, largest_cluster(target), in_float32)
    times = costs.microseconds(traits, among, costs.fitted(in_float32), in_float32)
    count = numpy.clip(int(_MICROSECONDS_FOR_A_ROUND / times.min()), _FEWEST_TRIALS, _MOST_TRIALS)
    ranked = [tiling.Tiling(*map(int, each)) for each in among[times.argsort()]]
    best, others = ranked[: count // 2], ranked[count // 2 : 2 * count]
    chosen = best + random.Random(str(task)).sample(others, min(len(others), count // 2))
    return traits, chosen, [trial(op, arguments, variant, each._asdict()) for each in chosen]


def time_trials(task: Task, prepared: Trials) -> dict[str, Any]:
    traits, tilings, functions = prepared
    _, arguments = product(task)
    jobs = [functools.partial(function, arguments) for function in functions]
    times = [round(each.median, 2) for each in timing.on_device(jobs, DEVICE, rounds=3)]
    return {"kind": task[0], "traits": traits, "tilings": tilings, "us": times}


def fit(products: list[dict[str, Any]], in_float32: bool) -> costs.Costs:
    import scipy.optimize

    def predicted(row: dict[str, Any], constants: Any) -> numpy.ndarray:
        traits, tilings = costs.Traits(*row["traits"]), numpy.array(row["tilings"])
        return costs.microseconds(traits, tilings, costs.Costs(*constants), in_float32)

    # The model takes arrays, so all timings go through it at once.
    owners = numpy.repeat(range(len(products)), [len(row["us"]) for row in products])
    fields = zip(*(row["traits"] for row in products), strict=True)
    traits = costs.Traits(*(numpy.array(field)[owners].T for field in fields))
    tilings, times = (numpy.concatenate([row[x] for row in products]) for x in ("tilings", "us"))
    # Only the tilings that come near a product's best can be mistaken for it.
    least = numpy.array([min(row["us"]) for row in products])[owners]
    weights = (least / times) ** 3

    def modelled(logarithms: numpy.ndarray) -> numpy.ndarray:
        return costs.microseconds(traits, tilings, costs.Costs(*numpy.exp(logarithms)), in_float32)

    def errors(logarithms: numpy.ndarray) -> numpy.ndarray:
        """An error that all tilings of a product share misleads no choice, so it counts little."""
        ratios = numpy.log(modelled(logarithms) / times)
        shared = numpy.bincount(owners, weights * ratios) / numpy.bincount(owners, weights)
        drift = 0.01 * (logarithms - start)  # A constant that no timing depends on stays put.
        return numpy.concatenate([drift, weights * (ratios - 0.8 * shared[owners])])

    def regrets(logarithms: numpy.ndarray) -> numpy.ndarray:
        """Return the time that the choices lose. To be smooth, each is drawn from the near best."""
        chances = (least / modelled(logarithms)) ** 50
        lost = numpy.bincount(owners, chances * numpy.log(times / least))
        lost /= numpy.bincount(owners, chances)
        return numpy.concatenate([logarithms - closest, numpy.sqrt(lost + 0.001)])

    # The model is fitted to the times, and then moved a little, to where it chooses best.
    start = numpy.log(costs.fitted(in_float32))
    closest = scipy.optimize.least_squares(errors, start, loss="soft_l1", f_scale=0.03).x
    best = scipy.optimize.least_squares(regrets, closest).x
    fitted = costs.Costs(*(float(f"{each:.4g}") for each in numpy.exp(best)))
    for kind, rows in itertools.groupby(products, lambda row: row["kind"]):
        losses = [row["us"][predicted(row, fitted).argmin()] / min(row["us"]) for row in rows]
        mean = statistics.geometric_mean(losses)
        print(f"{kind}: the choice takes {mean:.3f} of the best time, at most {max(losses):.2f}")
    return fitted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("measure", "fit"))
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    if options.step == "measure":
        tasks = [(kind, number) for kind, count in KINDS.items() for number in range(count)]
        save(options.file, DEVICE, products=in_processes(trials, time_trials, tasks))
        return
    measured = json.loads(options.file.read_bytes())
    result = {name: measured[name] for name in ("device", "commit")}
    for name, in_float32 in (("16 bits", False), ("float32", True)):
        own = [row for row in measured["products"] if (row["kind"] == "float32") == in_float32]
        result[name] = fit(own, in_float32)._asdict()
    write(costs.FILE, result)


if __name__ == "__main__":
    main()
