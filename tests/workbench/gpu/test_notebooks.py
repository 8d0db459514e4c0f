"""Notebooks: from a file, and in a real kernel."""

import json
import os

import pytest
from helpers import ROOT, opkiln_command

from opkiln.workbench.support.toolchains import gpu_arch

PROGRAM = """%%cuda --sim -D N={}
#include <cstdio>
__global__ void fill(int* x) {{ x[threadIdx.x] = 7; }}
int main() {{
  int *x, last;
  cudaMalloc(&x, 4 * sizeof(int));
  fill<<<1, N>>>(x);
  cudaMemcpy(&last, x + 3, sizeof last, cudaMemcpyDeviceToHost);
  printf("last is %d\\n", last);
  cudaFree(x);
}}"""
TRITON = """import torch, triton, triton.language as tl
@triton.jit
def last_wins(x):
    tl.store(x, tl.program_id(0))"""
LAUNCH = "x = torch.zeros(1, dtype=torch.int32).cuda()\nlast_wins[(2,)](x)\nprint(x)"


def notebook(*sources):
    import nbformat  # A machine that runs only the GPU tests may have no Jupyter.

    return nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))


def run(tmp_path, *sources):
    (tmp_path / "n.ipynb").write_text(json.dumps(notebook(*sources)))
    return json.loads(opkiln_command("run", "--sim", "--json", tmp_path / "n.ipynb").stdout)


def test_cells_run_in_order_up_to_a_failure(tmp_path):
    result = run(tmp_path, "%load_ext opkiln\nx = 6", "%time y = x * 7\ny", "y.no", "print('on')")
    assert "42" in result["stdout"] and "on\n" not in result["stdout"]
    assert "cell 3 of n.ipynb failed" in result["stderr"] and not result["ok"]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"cells": [{"cell_type": "code"}]}', '{"cells": [{"cell_type": "Code"}]}']
)
def test_a_file_that_is_no_notebook(tmp_path, text):
    (tmp_path / "n.ipynb").write_text(text)
    assert "is not a notebook" in str(opkiln_command("run", tmp_path / "n.ipynb").exception)


@pytest.mark.full
def test_a_finding_names_its_cell(tmp_path):
    result = run(tmp_path, PROGRAM.format(4), TRITON, LAUNCH)
    assert "last is 7" in result["stdout"] and "device='cuda:0'" in result["stdout"]
    places = [(each["file"], each["line"]) for each in result["findings"]]
    assert places == [(f"{tmp_path}/n.ipynb, cell 2", 4)]


@pytest.mark.full
@pytest.mark.skipif(gpu_arch() is not None, reason="a notebook uses the GPU if there is one")
def test_in_a_real_kernel(tmp_path, monkeypatch):
    import nbclient

    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'src'}:{os.environ.get('PYTHONPATH', '')}")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    book = notebook("%load_ext opkiln", TRITON, LAUNCH, PROGRAM.format(4), PROGRAM.format(5))
    nbclient.execute(book, str(tmp_path), timeout=600, allow_errors=True)
    printed = ["".join(each.get("text", "") for each in cell.outputs) for cell in book.cells]
    assert "simulated" in printed[0] and "device='cuda:0'" in printed[2]
    assert "Cell In[2]:4: error: race" in printed[2] and printed[3].startswith("last is 7")
    assert "cell:3: error: out-of-bounds" in printed[4] and "program failed" in printed[4]
