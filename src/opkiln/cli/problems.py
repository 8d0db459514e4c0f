"""`opkiln problems`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from opkiln.cli.common import Json, console, print_json, table
from opkiln.core.errors import OpkilnError
from opkiln.workbench.judge import folder as folders
from opkiln.workbench.judge import problems as catalogue
from opkiln.workbench.judge.problem import Problem


def problems(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Show only this problem.")
    ] = None,
    starters: Annotated[
        list[str] | None,
        typer.Option(
            "--starter", metavar="cuda|triton|pytorch|bang", help="Print a file to start from."
        ),
    ] = None,
    init: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write every problem's starter there.")
    ] = None,
    as_json: Json = False,
) -> None:
    languages = list(map(folders.language_named, starters or []))
    if init and name:
        raise OpkilnError("--init writes every problem; for one, use --starter and > FILE")
    if init:
        written, kept = folders.write_starters(init, languages or ["cuda"])
        if as_json:
            return print_json(written=written, kept=kept)
        aside = f"; {kept} were there" if kept else ""
        return print(f"Wrote {written} starters to {init}{aside}")
    if languages and not name:
        raise OpkilnError("--starter needs a problem's name, or --init DIR")
    chosen = [catalogue.named(name)] if name else catalogue.PROBLEMS
    if as_json:
        return print_json(problems=[_record(problem, languages) for problem in chosen])
    if languages:
        return print(*(folders.starter(chosen[0], each) for each in languages), sep="\n", end="")
    if name:
        print(f"{chosen[0].name}: {chosen[0].statement}")
        if "cuda" in chosen[0].languages:
            print(f'extern "C" void solve({chosen[0].declaration})')
        return None
    listing = table("", "problem", "level", "statement")
    for number, problem in enumerate(chosen, start=1):
        listing.add_row(str(number), problem.name, _level(problem), problem.statement)
    console().print(listing)


def _level(problem: Problem) -> str:
    return "easy" if problem.is_easy else "harder"


def _record(problem: Problem, languages: list[str]) -> dict[str, Any]:
    return {
        "name": problem.name,
        "level": _level(problem),
        "statement": problem.statement,
        "parameters": problem.declaration,
        "operator": problem.binding and problem.binding.name,
        "languages": problem.languages,
        "starters": {language: folders.starter(problem, language) for language in languages},
    }
