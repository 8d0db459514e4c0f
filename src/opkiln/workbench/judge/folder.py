"""Write starter files, and find the solutions in a folder."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from opkiln.core.errors import OpkilnError, unknown_name
from opkiln.sim.staging import read_source
from opkiln.workbench.judge import problems
from opkiln.workbench.judge.problem import SUFFIXES, Problem

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("starters")), keep_trailing_newline=True
)


def language_named(name: str) -> str:
    if name.lower() not in SUFFIXES:
        raise unknown_name("language", name, SUFFIXES)
    return name.lower()


def starter(problem: Problem, language: str) -> str:
    if language not in problem.languages:
        raise OpkilnError(f"{problem.name} is solved in PyTorch only")
    names = problem.python_parameters
    heading = f"{problem.name}: {problem.statement} Buffers are contiguous and row-major."
    if problem.flat and SUFFIXES[language] == ".py":
        heading += " Every tensor is flat."
    return _TEMPLATES.get_template(f"{language}.jinja").render(
        heading=textwrap.wrap(heading, 96),
        problem=problem,
        kernel=re.sub(r"^(\dd)-(.*)", r"\2_\1", problem.name).replace("-", "_") + "_kernel",
        names=", ".join(names),
        annotated=", ".join(f"{name}: {kind}" for name, kind in names.items()),
    )


def write_starters(folder: Path, languages: Sequence[str]) -> tuple[int, int]:
    """Return how many starters were written, and how many existing files were left as they are."""
    written = kept = 0
    for number, problem in enumerate(problems.PROBLEMS, start=1):
        for language in [each for each in languages if each in problem.languages] or ["pytorch"]:
            infix = f".{language}" if SUFFIXES[language] == ".py" else ""
            path = folder / f"{number:02}-{problem.name}{infix}{SUFFIXES[language]}"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with path.open("x", encoding="utf-8") as file:
                    written += bool(file.write(starter(problem, language)))
            except OSError as error:
                if not (isinstance(error, FileExistsError) and folder.is_dir()):
                    raise OpkilnError(f"cannot write {path}: {error.strerror}") from error
                kept += 1
    return written, kept


def solutions_in(folder: Path) -> Iterator[tuple[Problem | None, Path]]:
    """Yield each source file, with the problem that it or a folder above it is named after."""
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if path.suffix.lower() in SUFFIXES.values() and not any(p.startswith(".") for p in parts):
            names = [path.name.partition(".")[0], *reversed(parts[:-1])]
            yield next(filter(None, map(problems.find, names)), None), path


def is_untouched(problem: Problem, path: Path) -> bool:
    code = _code(read_source(path))
    return any(code == _code(starter(problem, language)) for language in problem.languages)


def _code(text: str) -> list[str]:
    """Return the words after the opening comment, which another release may word differently."""
    return re.sub(r"\A((#|//) .*\n)+", "", text).split()
