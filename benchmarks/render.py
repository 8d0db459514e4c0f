"""Write docs/performance.md and the README's chart from the saved results, or --check them."""

import itertools
import json
import statistics
import sys
from pathlib import Path

import jinja2

HERE = Path(__file__).parent
PAGES = [HERE.parent / "docs" / name for name in ("performance.md", "h100.svg")]


def read(name: str) -> dict:
    saved = json.loads((HERE / "results" / f"{name}.json").read_text(encoding="utf-8"))
    if saved["schema"] != 1:
        sys.exit(f"{name}.json has format version {saved['schema']}; this script reads version 1")
    return saved


def operators(name: str) -> dict:
    saved = read(name)
    for row in saved["results"]:
        words = [row["op"], row["dtype"], "x".join(map(str, row["shape"])), row["note"]]
        row["title"] = " ".join(filter(None, words)) + ", backward" * row["backward"]
        row["ours"] = row["entries"][0]
        row["by_name"] = {entry["name"]: entry for entry in reversed(row["entries"])}
        row["by_name"] |= {e["backend"]: e for e in row["entries"] if e["default"]}
        ladder = [e for e in row["entries"] if e["backend"] == "cuda" and e["status"] == "ok"]
        row["ladder"] = sorted(ladder, key=lambda entry: -entry["median_us"])
    return saved


def summaries(ratios: list[tuple[tuple, float]]) -> list[tuple]:
    """For each key: its parts, and the number, geometric mean and least of its ratios."""
    found = []
    for key, pairs in itertools.groupby(sorted(ratios), key=lambda pair: pair[0]):
        own = [ratio for _, ratio in pairs]
        found.append((*key, len(own), f"{statistics.geometric_mean(own):.2f}x", f"{own[0]:.2f}x"))
    return found


def sweeps() -> dict:
    attention, layers = read("attention-h100"), read("linear-h100")["results"]
    over_peers = [
        (
            (row["dtype"], "backward" if row["backward"] else "forward", peer),
            us / row["us"]["opkiln"],
        )
        for row in attention["results"]
        for peer, us in row["us"].items()
        if peer != "opkiln"
    ]
    over_cublas = [((row["dtype"], row["tokens"]), row["cublas_us"] / row["us"]) for row in layers]
    return {
        "attention": summaries(over_peers),
        "extra_bytes": attention["extra_bytes"],
        "layers": summaries(over_cublas)
        + summaries([((key[0], "all"), r) for key, r in over_cublas]),
    }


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
    files = {"": "h100", ", AVX-512": "cpu", ", AVX2": "cpu-avx2"}
    models = {kind: read(f"models-{name}") for kind, name in files.items()}
    return template.render(sweeps(), h100=operators("h100"), cpu=operators("cpu"), models=models)


if __name__ == "__main__":
    for page in PAGES:
        if "--check" not in sys.argv:
            page.write_text(render(page), encoding="utf-8")
        elif page.read_text(encoding="utf-8") != render(page):
            sys.exit(f"docs/{page.name} is out of date; run `make docs`")
