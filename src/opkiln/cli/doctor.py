"""`opkiln doctor`."""

from dataclasses import asdict

from rich.text import Text

from opkiln.cli.common import Json, console, print_json, table
from opkiln.workbench.doctor import diagnose
from opkiln.workbench.support.machine import versions


def doctor(as_json: Json = False) -> None:
    items = diagnose()
    if as_json:
        print_json(versions=versions(), items=list(map(asdict, items)))
        return
    report = table("what", "ready", "details")
    for item in items:
        ready = Text("yes", "green") if item.ok else Text("no", "yellow")
        report.add_row(item.name, ready, item.detail)
    console().print(report)
