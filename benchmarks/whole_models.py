"""Record `opkiln bench --models --compile` on a GPU, with all the tasks compiling at once.

python benchmarks/whole_models.py benchmarks/results/models-h100.json

It takes about five minutes. A run that is cut short leaves its results in a `.partial` file.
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
    parser.add_argument("file", type=Path)
    parser.add_argument("models", nargs="*", help="by default, all")
    options = parser.parse_args()
    chosen = tasks.tasks(options.models, GPU)
    journal = options.file.with_suffix(".partial")
    save(options.file, GPU, models=in_processes(started, measured, chosen, journal))
    journal.unlink()
