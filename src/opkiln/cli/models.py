"""`opkiln bench --models`."""

from dataclasses import asdict

from opkiln.cli.common import console, print_json, table, with_progress
from opkiln.core.errors import OpkilnError
from opkiln.workbench.bench import models, tasks
from opkiln.workbench.support import machine, selection

_FIGURES = ("ms", "vs eager", "difference", "first s", "peak MiB")


def bench(names: list[str], backends: list[str], compiled: bool, as_json: bool) -> int:
    backend, *others = selection.backends_named(backends)
    device = selection.device_for(backend, False)
    if others or backend != device.type:
        raise OpkilnError("--models needs one backend: cpu, or cuda where there is a GPU")
    chosen = with_progress(tasks.tasks(names, device), lambda task: f"{task.model} {task.step}")
    results = [models.bench(task, device, compiled) for task in chosen]
    name = machine.backend_device_name(backend)
    if as_json:
        records = list(map(asdict, results))
        print_json(devices={backend: name}, versions=machine.versions(), models=records)
    else:
        _print(results, name, _FIGURES if backend == "cuda" else _FIGURES[:-1])
    return int(any(each.accelerated.status != "ok" for each in results))


def _print(results: list[models.ModelResult], device: str, figures: tuple[str, ...]) -> None:
    report = table("model", "run by", *figures, "taken", numeric=figures, title=device)
    for each in results:
        title = models.title(each.model, each.dtype, each.autocast, each.step, each.shape)
        for entry in each.entries:
            cells = [
                f"{entry.median_ms:.1f}" if entry.median_ms else "WRONG",
                f"{entry.speedup:.2f}x" if entry.speedup else "",
                f"{entry.difference:.0e}" if entry.difference else "",
                f"{entry.first_step_s:.1f}",
                f"{(entry.peak_bytes or 0) >> 20:,}",
            ]
            taken = ", ".join(each.taken) if entry is each.accelerated else ""
            report.add_row(
                title if entry is each.eager else "", entry.name, *cells[: len(figures)], taken
            )
    console().print(report)
    print("ms: the median wall time of a step, or of a new token. first s: that of the first step.")
    print("difference: relative, of the logits, the gradients, or a compiled model's loss.")
