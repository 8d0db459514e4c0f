"""Write the measured figures into the docs from benchmarks/results/, or --check that they are.

A template in benchmarks/templates/ fills either a whole page, or the part of a hand-written page
that lies between a comment naming the template and an end comment.
"""

import argparse
import functools
import itertools
import json
import re
import statistics
import sys
from pathlib import Path

import jinja2

from opkiln.core import renamed
from opkiln.integrations.rules import TAKEOVERS
from opkiln.workbench.bench.models import title as task_title
from opkiln.workbench.support import workloads

HERE = Path(__file__).parent
ROOT = HERE.parent
WHOLE_PAGES = [ROOT / "docs" / name for name in ("performance.md", "h100.svg")]
PAGES = sorted({*WHOLE_PAGES, *ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")})
GENERATED_PART = re.compile(
    r"(<!-- Written by `make docs` from benchmarks/templates/(\S+) -->\n)"
    r"(.*?)"
    r"(<!-- End of written part -->)",
    re.DOTALL,
)


def read(name: str) -> dict:
    saved = json.loads((HERE / "results" / f"{name}.json").read_text(encoding="utf-8"))
    if saved["schema"] != 1:
        sys.exit(f"{name}.json has format version {saved['schema']}; this script reads version 1")
    return saved


def titled(rows: list[dict], title: str) -> dict:
    """Return the row with this title. Jinja's own lookups would print a blank for a missing one."""
    for row in rows:
        if row["title"] == title:
            return row
    sys.exit(f"a template asks for {title!r}, which the results do not hold")


@functools.cache
def operators(name: str) -> dict:
    saved = read(name)
    for row in saved["results"]:
        named_by = (row[field] for field in ("op", "dtype", "shape", "note", "backward"))
        row["title"] = workloads.title(*named_by)
        row["ours"] = row["entries"][0]
        row["by_name"] = {entry["name"]: entry for entry in reversed(row["entries"])}
        row["by_name"] |= {e["backend"]: e for e in row["entries"] if e["default"]}
        peers = [e for e in row["entries"] if not e["variant"] and e["status"] == "ok"]
        row["best"] = min(peers, key=lambda entry: entry["median_us"])
        ladder = [e for e in row["entries"] if e["backend"] == "cuda" and e["status"] == "ok"]
        for entry in ladder:
            entry["title"] = renamed.variant(row["op"], "cuda", entry["variant"])
        row["ladder"] = sorted(ladder, key=lambda entry: -entry["median_us"])
    return saved


def models(name: str) -> dict:
    saved = read(f"models-{name}")
    for row in saved["models"]:
        named_by = (row[field] for field in ("model", "dtype", "autocast", "step", "shape"))
        row["title"] = task_title(*named_by)
        row["by_name"] = {entry["name"]: entry for entry in row["entries"]}
        peers = [e for e in row["entries"] if e["median_ms"] and "opkiln" not in e["name"]]
        row["best"] = min(peers, key=lambda entry: entry["median_ms"])
    return saved


def summaries(ratios: list[tuple[tuple, float]]) -> list[tuple]:
    """Return, for each key, its parts and the number, geometric mean and least of its ratios."""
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


def shape_groups(name: str) -> dict:
    """Add a summary of each group of random shapes, in the order in which they were drawn."""
    saved = read(name)
    saved["groups"] = [
        summary
        for group, rows in itertools.groupby(saved["results"], key=lambda row: row["group"])
        for summary in summaries([((group,), row["eager_us"] / row["us"]) for row in rows])
    ]
    return saved


def agreement(name: str) -> dict:
    """Add what differs between the GPU and the simulator to the recorded comparison."""
    saved = read(name)
    for part in ("findings", "programs"):
        saved[f"differing_{part}"] = [row for row in saved[part] if row["gpu"] != row["simulator"]]
    for row in saved["counters"]:
        row["cells"] = [
            {"gpu": gpu, "simulator": ours, "is_close": abs(gpu - ours) <= 0.1 * gpu}
            for kind in ("load", "store", "bank_conflicts")
            for gpu, ours in [(row["gpu"][kind], row["simulator"][kind])]
        ]
    saved["cells"] = [cell for row in saved["counters"] for cell in row["cells"]]
    return saved


def origin(saved: dict) -> str:
    """Say where a results file came from, as a phrase that follows "measured"."""
    return (
        f"on {saved['date']} at commit {saved['commit']}, with PyTorch {saved['versions']['torch']}"
    )


def microseconds(entry: dict | jinja2.Undefined) -> str:
    if not entry:
        return ""
    if entry["status"] != "ok":
        return entry["status"]
    return f"{entry['median_us']:.{0 if entry['median_us'] >= 1000 else 1}f}"


def milliseconds(entry: dict | jinja2.Undefined) -> str:
    if not entry:
        return ""
    time = entry["median_ms"]
    return f"{time:.{1 if time >= 10 else 2}f}" if time else entry["status"]


def fill(template: str) -> str:
    loader = jinja2.FileSystemLoader(HERE / "templates")
    environment = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    environment.filters.update(us=microseconds, ms=milliseconds, titled=titled, origin=origin)
    readers = (read, operators, models, sweeps, shape_groups, agreement)
    environment.globals.update({reader.__name__: reader for reader in readers})
    return environment.get_template(template).render(takeovers=TAKEOVERS)


def fill_part(part: re.Match[str]) -> str:
    start, template, _, end = part.groups()
    return start + fill(template) + end


def render(page: Path) -> str:
    if page in WHOLE_PAGES:
        return fill(f"{page.name}.jinja")
    return GENERATED_PART.sub(fill_part, page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail on a stale page")
    only_check = parser.parse_args().check
    for page in PAGES:
        text = render(page)
        if page.exists() and page.read_text(encoding="utf-8") == text:
            continue
        if only_check:
            sys.exit(f"{page.relative_to(ROOT)} is out of date; run `make docs`")
        page.write_text(text, encoding="utf-8")
