"""Record `opkiln bench --models`. On a GPU it adds `--compile`, and all the tasks compile at once.

python benchmarks/whole_models.py cuda benchmarks/results/models-h100.json
python benchmarks/whole_models.py cpu benchmarks/results/models-cpu.json

On a GPU it takes about five minutes, and a run that is cut short leaves a `.partial` file.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

import torch
from saving import save
from sharing import in_processes

from opkiln.workbench.bench import models, tasks

GPU = torch.device("cuda")


def started(task: tasks.Task) -> list[models.Contender]:
    """Eager's first step waits for the task's own turn, since it needs the most memory."""
    found = list(models.contenders(task, GPU, compiled=True))
    for each in found[1:]:
        models.take_first_step(each)
    return found


def measured(task: tasks.Task, found: list[models.Contender]) -> dict:
    return asdict(models.measured(task, found, GPU))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["cuda", "cpu"])
    parser.add_argument("file", type=Path)
    parser.add_argument("models", nargs="*", help="by default, all")
    options = parser.parse_args()
    device, journal = torch.device(options.backend), options.file.with_suffix(".partial")
    chosen = tasks.tasks(options.models, device)
    if device == GPU:
        results = in_processes(started, measured, chosen, journal)
    else:
        results = [asdict(models.bench(task, device, compiled=False)) for task in chosen]
    save(options.file, device, models=results)
    journal.unlink(missing_ok=True)
