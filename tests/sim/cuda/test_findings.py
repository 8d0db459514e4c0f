"""The checker on programs/findings.cu, whose comments say what it must find."""

import re
from pathlib import Path

import pytest
from helpers import marked_findings

from opkiln.sim.staging import Program
from opkiln.workbench.run.program import Settings, run_simulated

SOURCE = Path(__file__).with_name("programs") / "findings.cu"
CASES = marked_findings(SOURCE)
pytestmark = pytest.mark.usefixtures("built_once")


def run(name, **settings):
    return run_simulated(Program(SOURCE), Settings([name], **settings))


@pytest.mark.parametrize("name", CASES)
def test_findings_are_those_marked_whatever_the_order_of_blocks(name):
    assert bool(CASES[name]) != name.startswith("right_")
    for seed in (0, 1, 2):
        outcome = run(name, seed=seed)
        findings = outcome.report.findings
        assert [(f.kind, f.severity) for f in findings] == [mark[:2] for mark in CASES[name]]
        for finding, (_, _, line) in zip(findings, CASES[name], strict=True):
            assert finding.file == str(SOURCE)
            assert line == finding.line or f"at line {line}" in finding.message
        assert outcome.status == (name == "host_reads_device"), outcome
        assert outcome.ok == all(severity == "warning" for _, severity, _ in CASES[name])


@pytest.mark.parametrize("name", [n for n in CASES if n.startswith(("right_", "volatile_"))])
def test_right_kernels_are_right_unchecked_too(name):
    assert run(name, check=False).ok


@pytest.mark.parametrize(
    "name, words",
    [
        ("write_past_end", r"unguarded: thread \(36,0,0\) of block \(1,0,0\) writes 4 bytes at 0x"),
        ("write_past_end", r"offset 400 of the 400-byte allocation"),
        ("read_before_start", r"offset -4 of the 128-byte allocation"),
        ("use_after_free", r"freed allocation"),
        ("host_pointer", r"not device memory"),
        ("shared_into_next_array", r"offset 128 of the 128-byte shared variable first"),
        ("misaligned_vector", r"offset 8 .* not a multiple of 16"),
        ("missing_barrier", r"thread \(32,0,0\) .* that thread \(31,0,0\) .* read at line \d+"),
        ("block_too_large", r"the block is \(64,32,1\)"),
        ("spin_deadlock", r"deadlock"),
        ("failed_assert", r"thread \(31,0,0\) .* assert\(threadIdx.x < n\)"),
    ],
)
def test_a_message_names_the_thread_and_the_place(name, words):
    assert re.search(words, run(name).report.findings[0].message)


def test_the_seed_picks_the_order_of_blocks(simulate):
    first, again, other = (simulate("order.cu", seed=seed).stdout for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(map(int, other.split())) == list(range(12))


def test_a_fault_in_a_library_function_names_the_line_that_called_it(simulate):
    outcome = simulate("swap.cu")
    assert [(f.kind, f.line) for f in outcome.report.findings] == [("out-of-bounds", 4)]


def test_a_bad_local_index_a_copy_of_unset_memory_and_a_leak_only_warn(simulate):
    outcome = simulate("warnings.cu")
    found = [(f.kind, f.line) for f in outcome.report.findings]
    assert outcome.ok and found == [("out-of-bounds", 4), ("uninitialized", 10), ("leak", 8)]


def test_host_threads_share_the_device(simulate):
    outcome = simulate("host_threads.cu")
    assert outcome.ok and not outcome.report.findings
