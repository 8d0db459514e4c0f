"""Write docs/performance.md from the saved results. With --check, only say if it is out of date."""

import json
import sys
from pathlib import Path

import jinja2

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"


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


def render() -> str:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["us"] = microseconds
    template = environment.from_string((HERE / "performance.md.jinja").read_text(encoding="utf-8"))
    return template.render({name: load(f"{name}.json") for name in ("h100", "h200", "cpu")})


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(render(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != render():
        sys.exit("docs/performance.md is out of date; run `make docs`")
