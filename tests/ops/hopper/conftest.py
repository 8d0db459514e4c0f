"""Hopper's kernels, in the simulator, on the model of its instructions beside this file."""

import shutil
import struct
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from opkiln.backends.cuda.compiler import INCLUDE_DIRS
from opkiln.backends.cuda.simulated import SimulatedCuda
from opkiln.core.call import Target
from opkiln.core.packing import lay_out
from opkiln.core.plan import Launch
from opkiln.core.sources import joined
from opkiln.dispatch import direct
from opkiln.sim.cuda.build import build_kernel

DYNAMIC = "extern __shared__ __align__(1024) unsigned char memory[];"


def encoded(recipe, addresses):
    address, (columns, rows, matrices) = addresses[recipe.slot], recipe.box
    assert (columns, matrices, recipe.itemsize) == (64, 1, 2) and rows <= 256
    assert all(n > 0 and n % 16 == 0 for n in (address, *recipe.byte_strides))
    return struct.pack("7q", address, *recipe.sizes, *recipe.byte_strides, rows)


class ModelledHopper(SimulatedCuda):
    target = Target("cuda", 90, 3)  # few processors, so that a block meets several tiles

    def __init__(self, headers):
        super().__init__()
        self.headers = headers
        self.launched = []

    def build(self, source, checked):
        text = joined(source.files, (self.headers, *INCLUDE_DIRS)) + "using namespace ok;\n"
        # The simulator has only an A100's shared memory, so the model brings its own.
        if "namespace model" in text:
            text = text.replace(DYNAMIC, "unsigned char* memory = model::shared_memory();")
        return build_kernel(text, f"ok::{source.entry}", checked)

    def _run(self, steps, memory, checks, addresses, scalars):
        for step in steps:
            maps = lay_out(step.arguments).maps if isinstance(step, Launch) else []
            if maps or (isinstance(step, Launch) and "Bf16x3" in step.source.entry):
                self.launched.append(step.source.entry.partition("<")[0])
                step = replace(step, shared_bytes=0)
            encodings = [encoded(recipe, addresses) for recipe in maps]
            super()._run([step], memory, None, addresses + encodings, scalars)


@pytest.fixture(scope="session")
def headers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    (folder / "ptx").mkdir()
    shutil.copy(Path(__file__).with_name("sm90.cuh"), folder / "ptx")
    return folder


@pytest.fixture
def hopper(headers, monkeypatch):
    runtime = ModelledHopper(headers)
    monkeypatch.setattr(direct, "runtime_for", lambda backend, device: runtime)
    direct.forget_plans()
    yield runtime
    direct.forget_plans()


@pytest.fixture(params=["modelled", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request):
    """The modelled runtime, or None for a real card."""
    if request.param == "modelled":
        return request.getfixturevalue("hopper")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    direct.forget_plans()
    request.addfinalizer(direct.forget_plans)
    return None
