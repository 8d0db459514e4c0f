"""`opkiln explain` gets the standard lessons right, and events agree with its estimates."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import EXAMPLES, opkiln_command

from opkiln.core.errors import OpkilnError
from opkiln.sim.cuda import instructions
from opkiln.sim.cuda.cost import CostModel
from opkiln.sim.cuda.effort import Effort, Geometry, WarpAccess
from opkiln.sim.staging import Program
from opkiln.workbench.explain import banks, page
from opkiln.workbench.explain.subjects import explain_program
from opkiln.workbench.run.program import Settings, run_simulated

LESSONS = Program(Path(__file__).with_name("explain_lessons.cu"))


@pytest.fixture(scope="module")
def lessons():
    return explain_program(LESSONS, Settings())


def comment_at(finding):
    return LESSONS.path.read_text().split("\n")[finding.line - 1].partition("// ")[2]


def us_each(explanation):
    return {k.kernel: k.estimated_us / k.launches for k in explanation.kernels}


@pytest.mark.parametrize(
    "slow, kind, fast",
    [
        ("every_other", "uncoalesced", "dense"),
        ("by_lane", "divergence", "by_warp"),
        ("each_thread", "atomic-contention", "each_block"),
    ],
)
def test_the_slow_kernel_is_blamed_and_its_twin_is_not(lessons, slow, kind, fast):
    assert [(f.kind, comment_at(f)) for f in lessons.only(slow).findings] == [(kind, slow)]
    assert lessons.only(fast).findings == []
    assert us_each(lessons)[slow] > us_each(lessons)[fast]


def test_the_transposes(lessons):
    assert lessons.only("direct").findings[0].kind == "uncoalesced"
    (conflict,) = lessons.only("tiled").findings
    assert comment_at(conflict) == "tiled" and "row of tile 1 element longer" in conflict.hint


def test_padding_is_not_advised_where_lanes_meet_within_a_row(lessons):
    finding = lessons.only("within_a_row").findings[0]
    assert "i + i / 32" in finding.hint and "longer" not in finding.hint


def test_only_the_wait_that_no_timer_needs_is_blamed_and_costs_add_up(lessons):
    assert [comment_at(f) for f in lessons.findings if f.kind == "host-sync"] == ["needless"]
    costs = [finding.likely_cost for finding in lessons.findings]
    assert costs == sorted(costs, reverse=True) and 0.5 < sum(costs) <= 1


def test_an_unknown_kernel_is_refused_with_the_known_ones(lessons):
    with pytest.raises(OpkilnError, match="by_lane"):
        lessons.only("by_lan")


def test_events_give_the_estimates(lessons):
    outcome = run_simulated(LESSONS, Settings())
    expected = [us_each(lessons)[name] for name in ("direct", "tiled")]
    assert list(map(float, outcome.stdout.split())) == pytest.approx(expected, rel=0.01)
    assert sum("estimates" in note for note in outcome.notes) == 1
    assert outcome.report.traffic == ()


def test_the_page_draws_each_lane_to_its_bank(lessons, tmp_path):
    page.write(tmp_path / "x.html", lessons.only("tiled"), LESSONS.path)
    text = (tmp_path / "x.html").read_text()
    ends = re.findall(r'<path class="error" d="M\d+ 21L([\d.]+)', text)
    assert len(ends) == 32 and len(set(ends)) == 1 and "31 extra passes" in text


@pytest.mark.full
def test_following_the_hints_ends_the_conflicts(lessons):
    padded = explain_program(LESSONS.defining({"PAD": "1"}), Settings())
    assert "bank-conflict" not in {finding.kind for finding in padded.findings}
    assert us_each(padded)["tiled"] < us_each(lessons)["tiled"] < us_each(lessons)["direct"]
    assert us_each(padded)["within_a_row"] < us_each(lessons)["within_a_row"]


@pytest.mark.full
def test_events_without_checking_say_that_they_time_the_simulation():
    notes = run_simulated(replace(LESSONS, arch=90), Settings(check=False)).notes
    assert [note for note in notes if "timed the simulation" in note]


@pytest.mark.parametrize(
    "width, step, array, words",
    [
        (4, 128, banks.Array(2, 4, 32), "1 element longer"),
        (16, 128, banks.Array(2, 2, 64), "8 elements longer"),
        (4, 256, banks.Array(2, 4, None), "256 bytes apart"),
        (4, 8, banks.Array(1, 4, 512), "i + i / 32"),
    ],
)
def test_a_remedy_fits_the_array(width, step, array, words):
    warp = WarpAccess(
        "shared", "load", width, "shared variable s", tuple(range(0, 32 * step, step))
    )
    assert words in banks.remedy(warp, array).hint


def test_a_copy_is_estimated_near_each_cards_bandwidth():
    sectors = 2**25
    for arch, bytes_per_us in {75: 320e3, 80: 1555e3, 90: 3352e3}.items():
        times = CostModel(arch).times(Effort(dram_sectors=sectors), Geometry(1024, 8, 4))
        assert times.limit == "DRAM" and 0.8 < 32 * sectors / times.running / bytes_per_us < 1


def test_a_multiplication_and_an_addition_weigh_one_instruction():
    hook = "\tcall\t*__sanitizer_cov_trace_pc@GOTPCREL(%rip)"
    rows = [hook, "\tmulss\t%xmm1, %xmm0", "\taddss\t%xmm2, %xmm0", hook, "\taddl\t$1, %eax"]
    text = instructions.weighted("\n".join(rows))
    assert text.count(hook) == 1 and ".long 1\n" in text


@pytest.mark.parametrize("call", ["call *expf@GOTPCREL(%rip)", "movq expf@GOTPCREL(%rip), %rax"])
def test_a_function_is_weighed_as_either_compiler_calls_it(call):
    rows = [" call __sanitizer_cov_trace_pc@PLT", " jmp .L2", ".L2:  # in a loop", f" {call}"]
    assert ".long 8\n" in instructions.weighted("\n".join(rows))


@pytest.mark.full
def test_two_versions_side_by_side():
    own = EXAMPLES / "own"
    cuda = f"{own / 'add.cu'},{own / 'bind.cpp'}:add_cuda"
    result = opkiln_command("explain", "add", "--with", cuda, "--with", own / "add.py", "--json")
    document = json.loads(result.stdout)
    mine, theirs = document["sides"]
    assert max(document["loss_us"], key=document["loss_us"].get) == "host-sync"
    assert theirs["findings"] == [] and theirs["kernels"][0]["limited_by"] == "DRAM"
    assert sum(theirs["causes"].values()) == pytest.approx(theirs["kernels"][0]["estimated_us"])
    # Both kernels move the same bytes, though one is counted in C++ and the other from its PTX.
    ours, others = (side["kernels"][0]["estimated_us"] for side in (mine, theirs))
    assert ours == pytest.approx(others, rel=0.1)


def test_cached_ptx_of_a_copy_is_read_as_this_files():
    ptx = pytest.importorskip("opkiln.workbench.user_code.gpu.triton.ptx")
    text = '.loc 1 7 2\n@%p1 ld.global.v4.b32 {%r1}, [%rd1];\n.file 1 "/old/copy.py"'
    assert ptx.code_by_line(text, "/new/own.py")["/new/own.py", 7].widths == {"load": 16}


TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def pick(x, y, STEP: tl.constexpr):
    at = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    values = tl.load(x + STEP * at)
    tl.store(y + at, values)

@triton.jit
def pile(x, y):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.atomic_add(y + at * 0, tl.load(x + at))

x, y = torch.zeros(2**21, device="cuda"), torch.zeros(2**19, device="cuda")
for _ in range(2):
    pick[(256,)](x, y, 4)
pile[(32,)](x, y)
"""


@pytest.mark.full
def test_a_triton_script(tmp_path):
    (tmp_path / "script.py").write_text(TRITON)
    document = json.loads(opkiln_command("explain", tmp_path / "script.py", "--json").stdout)
    found = {(f["kernel"], f["kind"], f["line"]) for f in document["findings"]}
    assert found == {("pick", "uncoalesced", 7), ("pile", "atomic-contention", 13)}
    assert [(k["kernel"], k["launches"]) for k in document["kernels"]] == [("pick", 2), ("pile", 1)]


@pytest.mark.full
def test_a_triton_solution():
    solution = EXAMPLES / "judge" / "08-sigmoid.triton.py"
    document = json.loads(opkiln_command("explain", "sigmoid", solution, "--sim", "--json").stdout)
    assert document["ok"] and document["findings"] == []
    assert [(k["kernel"], k["threads"]) for k in document["kernels"]] == [("kernel", 128)]
