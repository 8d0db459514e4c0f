"""Write docs/performance.md and the README's chart from the saved results, or --check them."""

import json
import sys
from pathlib import Path

import jinja2

HERE = Path(__file__).parent
PAGES = [HERE.parent / "docs" / name for name in ("performance.md", "h100.svg")]


def load(name: str) -> dict:
    saved = json.loads((HERE / "results" / name).read_text(encoding="utf-8"))
    if saved["schema"] != 1:
        sys.exit(f"{name} has format version {saved['schema']}; this script reads version 1")
    for row in saved["results"]:
        words = [row["op"], row["dtype"], "x".join(map(str, row["shape"])), row["note"]]
        row["title"] = " ".join(filter(None, words)) + ", backward" * row["backward"]
        row["ours"] = row["entries"][0]
        row["by_name"] = {entry["name"]: entry for entry in reversed(row["entries"])}
        ladder = [e for e in row["entries"] if e["name"] == "opkiln" and e["status"] == "ok"]
        row["ladder"] = sorted(ladder, key=lambda entry: -entry["median_us"])
    return saved


def microseconds(entry: dict | jinja2.Undefined) -> str:
    if not entry:
        return ""
    if entry["status"] != "ok":
        return entry["status"]
    return f"{entry['median_us']:.{0 if entry['median_us'] >= 1000 else 1}f}"


def render(page: Path) -> str:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["us"] = microseconds
    template = environment.from_string((HERE / f"{page.name}.jinja").read_text(encoding="utf-8"))
    models = json.loads((HERE / "results" / "models-cpu.json").read_text(encoding="utf-8"))
    operators = {name: load(f"{name}.json") for name in ("h100", "h200", "cpu")}
    return template.render(operators, models=models)


if __name__ == "__main__":
    for page in PAGES:
        if "--check" not in sys.argv:
            page.write_text(render(page), encoding="utf-8")
        elif page.read_text(encoding="utf-8") != render(page):
            sys.exit(f"docs/{page.name} is out of date; run `make docs`")
