"""`opkiln run` on what people give it: odd files, refused code, crashes and endless loops."""

import codecs
import json
import re
from pathlib import Path

import pytest
from helpers import opkiln_command as opkiln
from helpers import python

from opkiln import OpkilnError
from opkiln.sim.staging import MOST_BYTES, read_source
from opkiln.workbench.process import supervisor

SOURCES = Path(__file__).with_name("simulator_only")
HEADER, MAIN = ((SOURCES / name).read_text("utf-8") for name in ("saved.cuh", "saved.cu"))


def report(*arguments):
    result = opkiln("run", "--sim", "--json", *arguments)
    document = json.loads(result.stdout)
    assert document["schema"] == 1 and result.exit_code == (not document["ok"])
    return document


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("gbk"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
    ],
    ids=["bom", "gbk-crlf", "cr", "utf-16-crlf", "utf-16-unmarked"],
)
def test_files_as_people_save_them(tmp_path, save):
    (tmp_path / "saved.cu").write_bytes(save(HEADER))
    assert read_source(tmp_path / "saved.cu") == HEADER


def test_a_program_with_headers_macros_and_arguments_under_an_awkward_path(tmp_path):
    folder = tmp_path / 'it\'s \u4f5c\u4e1a $(1) "x"'
    (folder / "include").mkdir(parents=True)
    header, main = folder / "include" / "my kernels.CUH", folder / "MAIN FILE.CU"
    header.write_bytes(HEADER.replace("\n", "\r\n").encode("utf-16"))
    main.write_bytes(MAIN.encode("gbk"))
    command = (main, "-I", header.parent)
    assert report(*command, "--", "4")["stdout"] == "\u7ed3\u679c 4\n"
    assert report(*command, "-DSIZE=(2 + 3)", "--", "5")["stdout"] == "\u7ed3\u679c 5\n"
    (finding,) = report(*command, "--", "5")["findings"]
    assert list(finding) == ["kind", "severity", "file", "line", "message", "hint"]
    assert (finding["kind"], finding["file"], finding["line"]) == ("out-of-bounds", str(header), 5)
    assert report(*command, "--no-check", "--", "5")["ok"]


@pytest.mark.full
def test_output_goes_to_stdout_and_findings_to_stderr():
    done = python("-m", "opkiln", "run", "endings.cu", "nest", cwd=SOURCES, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (1, "started\n")
    assert "runs in the simulator" in done.stderr
    assert "endings.cu:6: error: bad-launch" in done.stderr


def refusals():
    """(the macro that selects it, its line, the words that its error must hold)."""
    text = (SOURCES / "refused.cu").read_text()
    for match in re.finditer(r"^#ifdef (\w+)  // (.*)", text, re.MULTILINE):
        yield pytest.param(match[1], text.count("\n", 0, match.end()) + 2, match[2], id=match[1])


@pytest.mark.parametrize("macro, line, words", list(refusals()))
def test_what_does_not_compile_is_named_with_its_file_and_line(macro, line, words):
    document = report(SOURCES / "refused.cu", "-D", macro)
    assert document["status"] is None
    assert f"{SOURCES}/refused.cu:{line}:" in document["problem"] and words in document["problem"]


def test_nothing_is_refused_in_a_dead_branch(simulate):
    assert simulate("refused.cu").ok


def test_a_file_with_no_main(simulate):
    assert "there is no main()" in simulate("saved.cuh").problem


@pytest.mark.parametrize(
    "case, problem, finding",
    [
        ("loop", "time limit of 0.5 s", ":2: error: timeout: loop: thread .0,0,0."),
        ("divide", "crashed", ":3: error: crash: .* divides an integer by zero"),
        ("recurse", "crashed", ":4: error: crash: recurse"),
        ("nest", "", ":6: error: bad-launch: nest is launched from kernels 1000 deep"),
        ("segfault", "crashed: Segmentation fault", ":16: error: crash: host code"),
        ("flood", "printed more than", ""),
        ("memory", "memory", ""),
        ("exit", "exited with status 3", ""),
    ],
)
def test_a_bad_end_is_told_and_earlier_output_is_kept(
    simulate, monkeypatch, case, problem, finding
):
    monkeypatch.setattr(supervisor, "MOST_OUTPUT", 1 << 16)
    monkeypatch.setattr(supervisor, "most_memory", lambda: 200 << 20)
    outcome = simulate("endings.cu", arguments=[case], seconds=0.5 if case == "loop" else 60)
    assert not outcome.ok and problem in (outcome.problem or "")
    assert re.search(finding, "".join(map(str, outcome.report.findings)))
    assert outcome.stdout.startswith("started\n")


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["absent.cu"], "no such file"),
        (["."], "not a regular file"),
        (["a.txt"], "ends in .cu"),
        (["binary.cu"], "is not text"),
        (["huge.cu"], "larger than 4 MiB"),
        (["a.cu", "-D", "1X"], "NAME=VALUE"),
        (["a.cu", "-D", "X=1\n#include <y>"], "on one line"),
        (["a.cu", "-I", "absent"], "no such folder"),
        (["a.cu", "--timeout", "nan"], "positive"),
        (["a.cu", "--counters", "--no-check"], "drop --no-check"),
    ],
)
def test_bad_usage(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    for name, data in {"a.cu": b"", "a.txt": b"", "binary.cu": b"\x7fELF\2\1\1\0" * 9}.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "huge.cu").write_bytes(b" " * (MOST_BYTES + 1))
    error = opkiln("run", *arguments).exception
    assert isinstance(error, OpkilnError) and words in str(error)


def test_check_says_that_it_simulated():
    result = opkiln("check", "fnv1a", "--sim", "--dtype", "int32", "--json")
    records = json.loads(result.stdout)["results"]
    assert result.exit_code == 0 and records
    assert all(r["backend"] == "cuda" and r["simulated"] and r["passed"] for r in records)
