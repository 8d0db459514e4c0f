"""Compare the simulator's model of each PTX instruction with a Hopper GPU, on random operands.

    python benchmarks/instruction_agreement.py RESULTS.json --observed observed.npz

The GPU's side needs only NVRTC. Its results are kept in the file of --observed, and if that file
exists no GPU is needed, so a model can be corrected on any machine. The exit status is 1 if an
instruction differs.
"""

import argparse
import json
import os
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from instructions import arithmetic, cooperation, tensor_cores
from instructions.case import SLOT_WORDS, THREADS, Group
from instructions.operands import differing, draw
from saving import origin, write

from opkiln.backends import runtime_for
from opkiln.backends.checking import checking
from opkiln.core.bound import BoundPlan
from opkiln.core.plan import Buffer, Launch, Plan, Source, TensorMap
from opkiln.core.tensors import TensorInfo
from opkiln.dispatch import executor
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.support.cards import simulating

GROUPS = [
    Group(cases.__name__, list(cases()))
    for cases in (
        arithmetic.integers,
        arithmetic.bit_fields,
        arithmetic.floats,
        arithmetic.approximations,
        arithmetic.comparisons,
        arithmetic.integer_conversions,
        arithmetic.float_conversions,
        cooperation.warps,
        tensor_cores.mma,
        cooperation.loads_and_stores,
        cooperation.atomics,
        cooperation.barriers,
        cooperation.copies,
        tensor_cores.wgmma,
    )
]
PARTS = ("registers", "global", "shared")
Arrays = Mapping[str, np.ndarray]  # Each is cases x threads x words, under "group.part".


def starting_values(group: Group) -> list[np.ndarray]:
    """Return the inputs, and then the PARTS as they are before the kernel runs."""
    threads, slot = group.blocks * THREADS, SLOT_WORDS * group.uses_memory
    widths = (group.inputs, group.outputs, slot, slot)
    arrays = [np.zeros((len(group.cases), threads, width), np.uint64) for width in widths]
    for case, inputs, _, *memories in zip(group.cases, *arrays, strict=True):
        random = np.random.default_rng(zlib.crc32(case.name.encode()))
        for i, kind in enumerate(case.inputs):
            inputs[:, i] = draw(kind, threads, random)
        if len(case.inputs) > 1 and case.inputs[0] == case.inputs[1]:
            inputs[::16, 1] = inputs[::16, 0]  # Chance alone seldom gives equal operands.
        for memory in memories if slot else ():
            memory.flat = draw(case.memory, memory.size, random)
    return arrays


def launch_of(group: Group, folder: Path) -> Launch:
    (path := folder / f"{group.name}.cu").write_text(group.source(), "utf-8")
    row, blocks = 8 * SLOT_WORDS, group.blocks * len(group.cases)
    # Every kernel takes a tensor map, so one that uses no memory gets a map of its inputs.
    slot, sizes = (2, (32, THREADS, blocks)) if group.uses_memory else (0, (32, 64, 1))
    tensor_map = TensorMap(slot, 4, sizes, (row, row * THREADS), (32, 64, 1))
    return Launch(
        Source((path,), "run"),
        (tensor_map, *map(Buffer, range(4))),
        (group.blocks, len(group.cases), 1),
        (THREADS, 1, 1),
        cluster=1 + group.uses_memory,
    )


def results_on(device: torch.device, groups: Sequence[Group]) -> Arrays:
    """Run the groups on a GPU or, given the CPU, in the simulator with every access checked."""
    runtime: Any = runtime_for("cuda", device)
    is_real, results = device.type == "cuda", {}
    with scratch_folder() as folder, simulating(90):
        launches = [launch_of(group, folder) for group in groups]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            build = runtime.compile if is_real else lambda x: runtime.build(x.source, True, False)
            list(pool.map(build, launches))
        for group, launch in zip(groups, launches, strict=True):
            tensors = [
                torch.tensor(x.view(np.int64), device=device) for x in starting_values(group)
            ]
            addresses = [x.data_ptr() for x in tensors]
            if is_real:
                plan = BoundPlan(b"", b"", (), (runtime.bind(launch),), 0, None)
                with runtime.current_stream() as stream:
                    executor.run(plan, (), addresses, (), stream)
            else:
                plan = Plan(group.name, (), (), (launch,))
                with checking():
                    runtime.prepare_plan(plan, list(map(TensorInfo.of, tensors)))(addresses, ())
            for part, x in zip(PARTS, tensors[1:], strict=True):
                results[f"{group.name}.{part}"] = x.cpu().numpy().view(np.uint64)
    return results


def differences(group: Group, ours: Arrays, theirs: Arrays) -> Iterator[dict[str, Any]]:
    """Yield each case whose results differ, with the first few threads in which they do."""
    inputs = starting_values(group)[0]
    for part in PARTS[: 3 if group.uses_memory else 1]:
        pairs = (each[f"{group.name}.{part}"] for each in (ours, theirs))
        for case, given, simulated, real in zip(group.cases, inputs, *pairs, strict=True):
            if len(threads := np.flatnonzero(differing(case, simulated, real).any(-1))):
                shown = {
                    "inputs": given[:, : len(case.inputs)],
                    "simulator": simulated,
                    "gpu": real,
                }
                examples = [
                    {name: " ".join(f"{word:x}" for word in x[thread]) for name, x in shown.items()}
                    for thread in threads[:3]
                ]
                yield {
                    "case": case.name,
                    "part": part,
                    "threads": len(threads),
                    "examples": examples,
                }


def observe() -> Arrays:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        sys.exit("this needs a Hopper GPU, or the file of --observed from a run that had one")
    device = torch.device("cuda", 0)
    about, results = json.dumps(origin(device)), results_on(device, GROUPS)
    return {"about": np.array(about), "cases": np.array(_checksum()), **results}


def _checksum() -> int:
    """Stands for the kernels and their operands."""
    parts = (part for g in GROUPS for part in (g.source().encode(), *starting_values(g)))
    return zlib.crc32(b"".join(map(bytes, parts)))


def main(results: Path, observed: Path | None) -> int:
    if observed and observed.exists():
        theirs = dict(np.load(observed))
        if theirs["cases"] != _checksum():
            sys.exit(f"{observed} is of other cases or operands; observe a GPU again")
    else:
        theirs = dict(observe())
        if observed:
            with observed.open("xb") as file:
                np.savez_compressed(file, **theirs)
    ours = results_on(torch.device("cpu"), GROUPS)
    rows = []
    for group in GROUPS:
        found = list(differences(group, ours, theirs))
        agreeing = len(group.cases) - len({each["case"] for each in found})
        sizes = {"cases": len(group.cases), "threads": group.blocks * THREADS}
        rows.append({"group": group.name, **sizes, "agreeing": agreeing, "differences": found})
        print(f"{group.name}: {agreeing} of {len(group.cases)} agree")
        for each in found:
            print(f"  {each['case']}: {each['threads']} threads, such as {each['examples'][0]}")
    write(results, {"schema": 1, **json.loads(str(theirs["about"])), "groups": rows})
    return int(any(row["differences"] for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", type=Path, help="where to write the comparison")
    parser.add_argument("--observed", type=Path, help="the GPU's results: read, or else written")
    sys.exit(main(**vars(parser.parse_args())))
