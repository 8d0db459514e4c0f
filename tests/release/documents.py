"""Run every form of `--json`, and describe the fields of the document that it prints."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from unittest import mock

from typer.testing import CliRunner

from opkiln.cli import app
from opkiln.workbench.judge.speed import Speed

_EXAMPLES = Path(__file__).parents[2] / "examples"
RIGHT = "def solve(x, y, n):\n    y.copy_(x.relu())\n"
WRONG = "def solve(x, y, n):\n    y.copy_(x)\n"
_FILES = {
    "solutions/relu.py": RIGHT,
    "solutions/sigmoid.py": "def solve(x, y, n):\n    raise ValueError\n",
    "solutions/unknown.py": "",
    "class.csv": "problem,file\nrelu,solutions/relu.py\n",
    "overrun.cu": """
        __global__ void fill(float* x) { for (int i = 0; i < 2; ++i) x[threadIdx.x + i] = SIZE; }
        int main() { float* x; cudaMalloc(&x, 4 * SIZE); fill<<<1, 32>>>(x); }
    """,
    "strided.cu": """
        __global__ void fill(float* x) {
          for (int i = 0; i < 32; ++i) x[32 * threadIdx.x + i] = 1;
        }
        int main() { float* x; cudaMalloc(&x, 4096); fill<<<1, 32>>>(x); }
    """,
    "wrong.py": "def relu(x):\n    return x\n",
}
_BENCH = "bench relu --backend bang --shape 4096"
# Each command line is chosen so that the lists in its document are not empty.
COMMAND_LINES = {
    "list": "list relu",
    "doctor": "doctor",
    "check": "check relu --with wrong.py",
    "bench": "bench relu --backend cpu --shape 64",
    "bench, simulated": _BENCH,
    "bench --compare": f"{_BENCH} --compare old.json",
    "bench --models": "bench --models resnet-18 --backend cpu",
    "tune": "tune relu --backend bang --shape 4096 --budget 0.001",
    "warm": "warm relu --backend cpu --shape 64",
    "cache info": "cache info",
    "cache clear": "cache clear",
    "problems": "problems relu --starter cuda",
    "problems --init": "problems --init starters",
    "judge": "judge sigmoid solutions/sigmoid.py --sim",
    "judge, a folder": "judge solutions --sim",
    "judge --batch": "judge --batch class.csv --jobs 1 --sim",
    "explain, CUDA": "explain strided.cu",
    "explain, BANG C": "explain softmax --backend bang --variant three_pass --shape 48x4096",
    "run, CUDA": "run overrun.cu -D SIZE=32 --counters",
    "run, BANG C": f"run {_EXAMPLES / 'bang' / 'vector_add.mlu'} --counters",
    "run --sweep": "run overrun.cu --sweep SIZE=32,33",
}


def printed_by(line):
    result = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False)
    return result.stdout


def fields_of_command(name, folder):
    """Run one of COMMAND_LINES in an empty folder, and return the fields of its document."""
    for path, text in _FILES.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)
    environment = {"OPKILN_TUNING_DIR": str(folder / "tuning")}
    if name.startswith("cache"):
        environment["OPKILN_CACHE_DIR"] = str(folder / "cache")
        (folder / "cache" / "host").mkdir(parents=True)
        (folder / "cache" / "host" / ("0" * 64)).write_text("an entry")
    with contextlib.chdir(folder), mock.patch.dict(os.environ, environment):
        if name == "bench --compare":
            Path("old.json").write_text(printed_by(_BENCH))
        document = json.loads(printed_by(COMMAND_LINES[name]))
    if name == "judge":
        # Only a GPU fills this list, with records of this class.
        document["timings"] = [{field.name: None for field in dataclasses.fields(Speed)}]
    return fields_of(document)


def fields_of(document):
    """Map each field's path, such as `results[].op`, to its JSON type; to None if always null."""
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean"}
    found = {}

    def visit(path, value):
        if found.get(path) is None:
            found[path] = None if value is None else kinds.get(type(value), "number")
        if isinstance(value, dict):
            for key, item in value.items():
                visit(f"{path}.{key}", item)
        elif isinstance(value, list):
            for item in value:
                visit(f"{path}[]", item)

    for key, value in document.items():
        visit(key, value)
    return found


def broken_fields(released, present):
    """Say which released fields are gone or have another type. Any field may be null."""
    return [
        f"{path} is gone" if path not in present else f"{path} was {kind} and is {present[path]}"
        for path, kind in released.items()
        if path not in present or (kind and present[path] not in (kind, None))
    ]
