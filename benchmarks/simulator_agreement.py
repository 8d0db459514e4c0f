"""How well the CUDA simulator agrees with a real GPU.

    python benchmarks/simulator_agreement.py hardware --file F.json  # needs a GPU and its toolkit
    python benchmarks/simulator_agreement.py compare --file F.json   # needs neither

The first step records what compute-sanitizer finds in the kernels of tests/sim/programs, what ncu
counts on the transpose and softmax ladders, and what whole programs print. The second does the same
in the simulator, and prints the tables of docs/simulators.md.
"""

import argparse
import csv
import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import opkiln as ok
from opkiln.backends import runtime_for
from opkiln.backends.checking import checking
from opkiln.backends.cuda import simulated
from opkiln.backends.cuda.compiler import INCLUDE_DIRS
from opkiln.core import registry
from opkiln.core.errors import OpkilnError
from opkiln.sim.cuda.build import ARCH
from opkiln.sim.staging import Program
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.run import Settings, build_with_nvcc, find_nvcc, run_simulated

ROOT = Path(__file__).resolve().parents[1]
FINDINGS = ROOT / "tests/sim/programs/findings.cu"
TRANSPOSES = ROOT / "examples/cuda/transpose.cu"
PROGRAMS = [
    *sorted(set(FINDINGS.parent.glob("*.cu")) - {FINDINGS}),
    *sorted(TRANSPOSES.parent.glob("*.cu")),
]
SHAPES = {"transpose": (512, 384), "softmax": (96, 2048)}
DTYPES = (torch.float32, torch.bfloat16)

SECTORS = {
    "load": "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "store": "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
}
# The hardware's own counters. They also count passes lost to other traffic through L1.
CONFLICTS = [f"l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_{op}.sum" for op in ("ld", "st")]
# From the addresses alone: the passes made, and the fewest possible.
PASSES = ["memory_l1_wavefronts_shared", "memory_l1_wavefronts_shared_ideal"]
# What compute-sanitizer prints, and the simulator's name for it.
KINDS = {
    r"misaligned": "misaligned",
    r"is out of bounds|Out-of-range": "out-of-bounds",
    r"Uninitialized __\w+__ memory": "uninitialized",
    r"Race reported|hazard detected": "race",
    r"Barrier error": "barrier",
    r"Program hit \w+ [^\n]* to cudaLaunchKernel": "bad-launch",
    r"Program hit cudaErrorInvalidValue [^\n]* to cudaMemcpy": "out-of-bounds",
}


def cases():
    """(name, compute-sanitizer tool) of each kernel that is safe to run on a GPU."""
    found = re.findall(r"^CASE\((\w+), (\w+)\)", FINDINGS.read_text(), re.MULTILINE)
    return [(name, tool) for name, tool in found if tool != "none"]


def ladder(device):
    """(label, call) for each portable variant."""
    for op, shape in SHAPES.items():
        for dtype in DTYPES:
            x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype).to(device)
            variants = registry.variants(registry.operators(op)[0], "cuda")
            for variant in (each.name for each in reversed(variants) if each.min_arch <= ARCH):
                label = f"{op} {variant} {str(dtype).removeprefix('torch.')}"
                yield (
                    label,
                    lambda o=op, v=variant, x=x: getattr(ok, o)(x, backend="cuda", variant=v),
                )


# The step on the GPU.


def capture(command, seconds):
    """What a command printed. A failure of any kind is a result like any other."""
    started, pipe = time.monotonic(), subprocess.PIPE
    try:
        child = subprocess.Popen(
            list(map(str, command)),
            stdout=pipe,
            stderr=pipe,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        return {"status": None, "stdout": "", "stderr": str(error)}
    try:
        stdout, stderr = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        stdout, stderr = child.communicate()
    seconds = round(time.monotonic() - started, 1)
    return {
        "status": child.returncode,
        "stdout": stdout[:200_000],
        "stderr": stderr[:20_000],
        "seconds": seconds,
    }


def toolkit(name):
    return shutil.which(name) or Path(find_nvcc() or "nvcc").resolve().with_name(name)


def launch_ladder(_):
    """Launch what the simulator would: the plans for its device, not for this one."""
    device = torch.device("cuda", 0)
    runtime, processors = runtime_for("cuda", device), simulated.SimulatedCuda.target.processors
    runtime.target = dataclasses.replace(runtime.target, processors=processors)
    for label, call in ladder(device):
        try:
            call()
        except OpkilnError as error:
            print(f"{label}: {error}", file=sys.stderr)
    torch.cuda.synchronize()


def profile(command, seconds):
    ncu = [
        toolkit("ncu"),
        "--clock-control",
        "none",
        "--csv",
        "--page",
        "raw",
        "--print-units",
        "base",
    ]
    ncu += ["--kernel-name", "regex:transpose_|softmax_|pointwise_", "--metrics"]
    basic = [*SECTORS.values(), *CONFLICTS]
    result = capture([*ncu, ",".join(basic + PASSES), *command], seconds)
    if not profiled_launches(result) and result.get("seconds", 0) < seconds / 2:
        result = {"first_try": result, **capture([*ncu, ",".join(basic), *command], seconds / 2)}
    return {**result, "launches": profiled_launches(result)}


def profiled_launches(result):
    rows = csv.DictReader(line for line in result["stdout"].splitlines() if line.startswith('"'))
    wanted = [*SECTORS.values(), *CONFLICTS, *PASSES]
    return [
        {"kernel": row["Kernel Name"], **{name: number(row.get(name)) for name in wanted}}
        for row in rows
        if (row.get("ID") or "").isdigit()
    ]


def number(text):
    match = re.match(r"[\d,]+", text or "")
    return int(match[0].replace(",", "")) if match else None


def sanitizer_kinds(result):
    return sorted({kind for pattern, kind in KINDS.items() if re.search(pattern, result["stdout"])})


def hardware(file):
    major, minor = torch.cuda.get_device_capability()
    record = {"format": 1, "device": torch.cuda.get_device_name(), "errors": []}
    record["nvcc"] = capture([toolkit("nvcc"), "--version"], 10)["stdout"]
    this_ladder = [sys.executable, __file__, "ladder", "--file", file]
    includes = [f"-I{folder}" for folder in INCLUDE_DIRS]

    def save(name, compute):
        try:
            record[name] = compute()
        except Exception as error:
            record["errors"].append(f"{name}: {error!r}")
        file.write_text(json.dumps(record, indent=1))

    def run_program(path):
        return capture(
            [sys.executable, "-m", "opkiln", "run", path, *includes, "--json", "--timeout", "15"],
            45,
        )

    def build(path):
        (folder / path.stem).mkdir()
        return build_with_nvcc(Program(path), 10 * major + minor, folder / path.stem)

    def sanitize(case):
        name, tool = case
        result = capture(
            [
                toolkit("compute-sanitizer"),
                "--tool",
                tool,
                "--print-limit",
                "4",
                findings.result(),
                name,
            ],
            20,
        )
        return {**result, "tool": tool, "kinds": sanitizer_kinds(result)}

    with scratch_folder() as folder, ThreadPoolExecutor(24) as pool:
        findings, transposes = pool.submit(build, FINDINGS), pool.submit(build, TRANSPOSES)
        compiled = pool.submit(
            capture, this_ladder, 40
        )  # fills the cache, so that ncu need not wait
        programs = pool.map(run_program, PROGRAMS)
        save("programs", lambda: {p.name: r for p, r in zip(PROGRAMS, programs, strict=True)})
        # One faulty kernel hangs the GPU until it is killed, so these wait for the programs.
        sanitized = pool.map(sanitize, cases())
        save("findings", lambda: {c[0]: r for c, r in zip(cases(), sanitized, strict=True)})
        save("ladder_alone", compiled.result)
        # The profiler needs the GPU to itself.
        save("ladder", lambda: profile(this_ladder, 40))
        save("example", lambda: profile([transposes.result()], 12))
    print(f"wrote {file}; errors: {record['errors'] or 'none'}")


# The comparison.


def print_table(headings, rows):
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()


def compare_findings(record):
    rows, same = [], 0
    for name, theirs in record.get("findings", {}).items():
        found = run_simulated(Program(FINDINGS), Settings([name])).report.findings
        ours, kinds = sorted({finding.kind for finding in found}), sanitizer_kinds(theirs)
        if "SUMMARY" not in theirs["stdout"]:
            kinds = ["did not finish"]
        same += ours == kinds
        if ours != kinds:
            rows.append(
                [
                    f"`{name}`",
                    f"{theirs['tool']}: {', '.join(kinds) or 'nothing'}",
                    ", ".join(ours) or "nothing",
                ]
            )
    print(f"Findings: {same} of {same + len(rows)} kernels get the same kinds. The others:\n")
    print_table(["Kernel", "compute-sanitizer", "Simulator"], rows)


def compare_programs(record):
    same = 0
    for path in PROGRAMS:
        ours = run_simulated(Program(path, {}, INCLUDE_DIRS), Settings())
        raw = record.get("programs", {}).get(path.name, {})
        theirs = json.loads(raw.get("stdout") or "{}")
        if theirs.get("simulated") is not False or theirs["status"] is None:
            print(
                f"{path.name} did not run on the GPU: {theirs.get('problem') or raw.get('stderr')}"
            )
        elif (theirs["stdout"], theirs["status"]) == (ours.stdout, ours.status):
            same += 1
        else:
            gpu, sim = theirs["stdout"].splitlines(), ours.stdout.splitlines()
            print(f"{path.name} differs: status {theirs['status']} on the GPU, {ours.status} here")
            print(*(f"  GPU only: {line}" for line in gpu if line not in sim), sep="\n")
            print(*(f"  simulator only: {line}" for line in sim if line not in gpu), sep="\n")
    print(f"Programs: {same} of {len(PROGRAMS)} print the same and exit alike.\n")


def simulated_launches():
    """(label, kernel, its traffic) for each launch, in the order of the hardware step."""
    for label, call in ladder("cpu"):
        with checking(count=True) as reports:
            try:
                call()
            except OpkilnError:
                continue
        for report in reports:
            yield label, report.traffic[0].kernel, report.traffic
    traffic = run_simulated(Program(TRANSPOSES), Settings(count=True)).report.traffic
    for kernel in dict.fromkeys(row.kernel for row in traffic):
        yield (
            f"example {kernel.removeprefix('transpose_')} float32",
            kernel,
            [r for r in traffic if r.kernel == kernel],
        )


def compare_counters(record):
    theirs = [
        launch for part in ("ladder", "example") for launch in profiled_launches(record[part])
    ]
    totals = {}
    for label, kernel, traffic in simulated_launches():
        launch = next(
            (each for each in theirs if re.search(rf"\b{kernel}\b", each["kernel"])), None
        )
        if launch is None:
            print(f"ncu has no launch of {kernel}")
            continue
        theirs.remove(launch)
        made, fewest = (launch[name] for name in PASSES)
        counts = [
            *(
                n
                for access, name in SECTORS.items()
                for n in (launch[name], sum(r.sectors for r in traffic if r.access == access))
            ),
            (made or 0) - (fewest or 0),
            sum(row.bank_conflicts for row in traffic),
            sum(launch[name] for name in CONFLICTS),
        ]
        totals[label] = [a + b for a, b in zip(totals.get(label, [0] * 7), counts, strict=True)]
    rows = [
        [label, *(f"{c[i]} / {c[i + 1]}" for i in (0, 2, 4)), c[6]] for label, c in totals.items()
    ]
    pairs = [(c[i], c[i + 1]) for c in totals.values() for i in (0, 2, 4)]
    close = sum(abs(gpu - sim) <= 0.1 * gpu for gpu, sim in pairs)
    print(f"Counters, as ncu / simulator: {close} of {len(pairs)} pairs are within 10%.\n")
    print_table(
        ["Kernel", "Sectors loaded", "Sectors stored", "Bank conflicts", "L1's conflict counter"],
        rows,
    )


def compare(file):
    record = json.loads(file.read_text())
    print(f"{record['device']}\n")
    for part in (compare_programs, compare_findings, compare_counters):
        part(record)


if __name__ == "__main__":
    steps = {"hardware": hardware, "compare": compare, "ladder": launch_ladder}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=steps, help="`ladder` is what `hardware` runs under ncu")
    parser.add_argument("--file", type=Path, required=True, help="the record of the hardware step")
    options = parser.parse_args()
    steps[options.step](options.file)
