"""Many processes, kills, a full disk, endless shapes and random cases."""

import errno
import gc
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import differential
import pytest
import torch
from helpers import python, random, script

import opkiln as ok
from opkiln.core import cache
from opkiln.dispatch import direct

FIRST_CALL = "assert ok.relu(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]"


@pytest.mark.full
def test_sixteen_processes_start_on_one_empty_cache(tmp_path):
    with ThreadPoolExecutor(16) as pool:
        runs = list(pool.map(lambda _: script(FIRST_CALL, OPKILN_CACHE_DIR=tmp_path), range(16)))
    assert not any("opkiln" in run.stderr for run in runs)
    assert len(list((tmp_path / "host").iterdir())) == 2  # the kernel, and the native executor


@pytest.mark.full
def test_a_kill_during_a_compile_costs_only_that_compile(tmp_path):
    compiler, killed = tmp_path / "compiler", tmp_path / "killed"
    compiler.write_text(
        f'#!/bin/sh\n{shutil.which("c++")} "$@" || exit\n'
        f'[ -e "{killed}" ] || {{ touch "{killed}"; kill -9 $PPID; }}\n'
    )
    compiler.chmod(0o755)
    environment = {"CXX": compiler, "OPKILN_CACHE_DIR": tmp_path / "cache", "TMPDIR": tmp_path}
    first = python("-c", f"import torch, opkiln as ok; {FIRST_CALL}", **environment)
    assert first.returncode == -9
    script(FIRST_CALL, **environment)


def test_a_disk_that_fills_leaves_no_part_of_an_entry(tmp_path, monkeypatch):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.warns(UserWarning, match="No space left"):
        assert cache.cached("host", ["key"], lambda: b"whole") == b"whole"
    assert not list((tmp_path / "host").iterdir())


@pytest.mark.full
def test_endless_shapes_keep_a_bounded_number_of_objects(monkeypatch):
    monkeypatch.setattr(direct, "MAX_PLANS", 64)
    direct.forget_plans()
    x, counts = random(4000), []
    for first in (1000, 2000, 3000):
        for size in range(first, first + 1000):
            ok.reshape(ok.add(x[:size], 1.0), (1, size))
        gc.collect()
        counts.append(sys.getallocatedblocks())
    assert counts[2] - counts[1] < 1000


def test_threads_that_push_each_others_plans_out(monkeypatch):
    monkeypatch.setattr(direct, "MAX_PLANS", 2)
    direct.forget_plans()
    x, interval = random(2000), sys.getswitchinterval()

    def work(first):
        return all(torch.equal(ok.relu(x[:n]), x[:n].relu()) for n in range(first, first + 200))

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(work, range(100, 1700, 200)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 60), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_random_cases_against_float64(seeds, device):
    verdicts = [differential.one_round(seed, device.type, device, 2**14) for seed in seeds]
    outcomes = dict(zip(seeds, map(differential.outcome, verdicts), strict=True))
    assert "failed" not in outcomes.values() and "passed" in outcomes.values(), outcomes


@pytest.mark.full
def test_a_workers_locks_leave_no_warning():
    done = script("""
        from opkiln.workbench.process.worker import Worker
        with Worker() as worker:
            worker.ask(60, exec, "import multiprocessing as m; m.kept = m.Lock()")
    """)
    assert done.stderr == ""
