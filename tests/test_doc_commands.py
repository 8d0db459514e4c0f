"""The commands in the docs run, and print what the pages quote."""

import re
import shlex

import pytest
from helpers import EXAMPLES, ROOT, opkiln_command

TUTORIAL_FILES = EXAMPLES / "tutorial"
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text("utf-8")


def transcripts(page):
    """Return the command and the output of each block that shows one command with its output."""
    return re.findall(r"```console\n\$ opkiln ([^\n]*)\n((?:[^$`]|`(?!``))+)```", page)


def is_quoted(quote, text):
    """A page may wrap lines, and `...` stands for any text."""
    parts = (re.escape(" ".join(part.split())) for part in quote.split("..."))
    return re.fullmatch(".*".join(parts), " ".join(text.split())) is not None


def assert_prints(command, quote):
    result = opkiln_command(*shlex.split(command))
    printed = re.sub(r"(?m)^\[\d+/\d+\] .*", "", result.output)  # A slow machine shows progress.
    assert is_quoted(quote, printed), (result.output, result.exception)
    assert result.exit_code == int(": error: " in quote)


@pytest.mark.parametrize(
    "command, quote", [pytest.param(*step, id=step[0]) for step in transcripts(TUTORIAL)]
)
def test_a_step_of_the_tutorial(command, quote, monkeypatch):
    monkeypatch.chdir(TUTORIAL_FILES)
    assert_prints(command, quote)


def test_every_command_of_the_tutorial_is_run_and_every_file_is_used():
    commands = [command for command, _ in transcripts(TUTORIAL)]
    assert len(commands) == TUTORIAL.count("$ ")
    used = {word for command in commands for word in command.split() if word.endswith(".cu")}
    assert used == {path.name for path in TUTORIAL_FILES.glob("*.cu")}


def test_each_snippet_of_the_tutorial_is_in_the_file_that_its_section_names_first():
    snippets = re.findall(r"\n## .*?`(\w+\.cu)`[^#]*?```cuda\n(.*?)```", TUTORIAL, re.DOTALL)
    assert len(snippets) == TUTORIAL.count("```cuda") > 0
    for name, snippet in snippets:
        assert is_quoted(f"...{snippet}...", (TUTORIAL_FILES / name).read_text("utf-8")), name


@pytest.mark.full
@pytest.mark.parametrize("page", ["docs/simulators.md", "docs/bang.md", "docs/python.md"])
def test_the_output_that_a_simulators_page_quotes(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    found = transcripts((ROOT / page).read_text("utf-8"))
    assert found
    for command, quote in found:
        assert_prints(f"{command} --sim", quote)


@pytest.mark.full
@pytest.mark.parametrize("page", ["README.md", "README.zh-CN.md"])
def test_the_readmes_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"^\$ opkiln (.*)", (ROOT / page).read_text("utf-8"), re.MULTILINE)
    assert commands
    for command in commands:
        result = opkiln_command(*shlex.split(command, comments=True))
        shows_a_race = bool(re.search("# (it fails|会失败)", command))
        outcome = result.exit_code, ": error: race: " in result.output
        assert outcome == (int(shows_a_race), shows_a_race), (command, result.output)
