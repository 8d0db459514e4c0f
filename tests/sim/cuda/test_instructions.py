"""The cases of benchmarks/instruction_agreement.py, which run on a GPU and in the simulator."""

import importlib
import re

import numpy as np
import pytest
import torch
from helpers import ROOT

from opkiln.sim.cuda.ptx import syntax
from opkiln.sim.cuda.ptx.table import ROWS, row_of

CPU = torch.device("cpu")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("instruction_agreement")


def test_every_model_has_a_case_unless_it_ends_the_thread(script):
    texts = re.findall(r'asm volatile\("(.*?)"', "".join(g.source() for g in script.GROUPS))
    parsed = (each for text in texts for each in syntax.parse(text))
    used = {row_of(each.mnemonic).model for each in parsed if isinstance(each, syntax.Instruction)}
    assert {row.model for row in ROWS} - used == {"exit", "trap"}


def test_a_wrong_bit_is_a_difference_and_another_nan_is_not(script):
    (group,) = (each for each in script.GROUPS if each.name == "floats")
    theirs = {"floats.registers": np.zeros((len(group.cases), 4, 1), np.uint64)}
    ours = {"floats.registers": theirs["floats.registers"].copy()}
    ours["floats.registers"][0, :2, 0], theirs["floats.registers"][0, 1] = (
        (1, 0x7FC00000),
        0x7FFFFFFF,
    )
    (found,) = script.differences(group, ours, theirs)
    assert (found["case"], found["threads"]) == ("add.rn.f32", 1)


@pytest.mark.full
def test_the_simulator_runs_every_case_and_each_has_an_effect(script):
    results = script.results_on(CPU, script.GROUPS)
    idle = set()
    for group in script.GROUPS:
        pairs = zip(script.PARTS, script.starting_values(group)[1:], strict=True)
        changed = sum((results[f"{group.name}.{part}"] != x).sum((1, 2)) for part, x in pairs)
        idle |= {case.name for case, count in zip(group.cases, changed, strict=True) if not count}
    # These are predicates that are false in every thread.
    assert [name for name in idle if not name.startswith(("isspacep", "vote", "bar.red"))] == []


@pytest.mark.gpu
def test_a_gpu_computes_the_same(script):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    ours, theirs = (script.results_on(d, script.GROUPS) for d in (CPU, torch.device("cuda", 0)))
    assert not [each for group in script.GROUPS for each in script.differences(group, ours, theirs)]
