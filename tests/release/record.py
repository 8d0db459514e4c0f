"""Record what a release promises, and files that it wrote, in a new folder.

    cd tests && python -m release.record release/COMMIT

Run it once, with that commit installed. Use the oldest supported PyTorch, since a newer one can
load its exported program. The tests read every such folder, so a folder is never edited afterwards.
"""

import contextlib
import itertools
import json
import os
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from release import documents, exported, interface, tuned_calls
from release.packages import record_packages

from opkiln.core import registry, tuning
from opkiln.core.samples import Samples
from opkiln.workbench.support.workloads import shapes_of


def write_lines(path, mapping):
    """Write a JSON object with one entry on each line."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_interface(folder):
    names = [interface.python_names(module).items() for module in interface.MODULES]
    write_lines(folder / "python.json", dict(itertools.chain(*names)))
    write_lines(folder / "commands.json", interface.commands())
    write_lines(folder / "schemas.json", interface.schemas())
    fields = {}
    for name in documents.COMMAND_LINES:
        with tempfile.TemporaryDirectory() as scratch:
            fields[name] = documents.fields_of_command(name, Path(scratch))
    write_lines(folder / "fields.json", fields)


def record_results(folder):
    line = "bench relu --backend cpu --backend bang --shape 4096"
    (folder / "bench.json").write_text(documents.printed_by(line))
    (folder / "batch").mkdir()
    with contextlib.chdir(folder / "batch"):
        Path("right.py").write_text(documents.RIGHT)
        Path("wrong.py").write_text(documents.WRONG)
        rows = "problem,file,who\nrelu,right.py,李雷\nrelu,wrong.py,Müller\n"
        Path("class.csv").write_text(rows, "utf-8")
        documents.printed_by("judge --batch class.csv --jobs 1 --sim")


def record_export(folder):
    program = torch.export.export(exported.Model(), (exported.example(),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of this checkout.
    torch.export.save(program, folder / "model.pt2")


def calls_of(base):
    """Yield (operator, arguments) for the workloads, and then the cases, of every overload."""
    overloads = registry.operators(base)
    for op in (each for each in overloads if each.reference):
        cases = (case for dtype in op.dtypes[:3] for case in op.cases(Samples.seeded(dtype)))
        for arguments in itertools.chain(map(shapes_of, op.workloads), (c[1] for c in cases)):
            as_stored = json.loads(json.dumps(list(map(tuned_calls.encoded, arguments))))
            for each in overloads:
                if each.signature.types == op.signature.types:
                    yield each, as_stored


def winner_for(planned, taken):
    """Pick parameters that change the plan and that no other variant has. They are not timed."""
    variant, call = planned.variant, planned.call
    candidates = list(itertools.product(*variant.space.values()))
    random.Random(0).shuffle(candidates)
    for values in candidates[:200]:
        tuned = replace(call, tuned=dict(zip(variant.space, values, strict=True)))
        is_usable = sorted(values) not in taken and variant.lack(tuned) is None
        if is_usable and variant.plan(tuned) != variant.plan(call):
            taken.append(sorted(values))
            return tuned.tuned
    return None


def record_winner(op, backend, variant, taken):
    for forward, arguments in calls_of(op.base.removesuffix("_grad")):
        for planned in tuned_calls.planned(forward, arguments, backend, variant):
            is_wanted = planned.op is op and planned.variant.name == variant
            if is_wanted and (parameters := winner_for(planned, taken)):
                key = tuning.Key.of(op, planned.variant, planned.call)
                tuning.save(key, planned.call.target, parameters)
                return [forward.name, arguments]
    raise LookupError(f"no call of {op.name} can be tuned with {backend} {variant}")


def record_tuning(folder):
    os.environ["OPKILN_TUNING_DIR"] = str(folder / "tuning")
    calls = {}
    for op, backend in itertools.product(registry.operators(), tuned_calls.TARGETS):
        taken = []
        for name in dict.fromkeys(v.name for v in registry.variants(op, backend) if v.space):
            calls[f"{op.name} {backend} {name}"] = record_winner(op, backend, name, taken)
    (folder / "tuning" / ".lock").unlink()
    write_lines(folder / "tuned_calls.json", calls)


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    destination.mkdir()
    for record in (record_interface, record_results, record_export, record_tuning, record_packages):
        record(destination)
