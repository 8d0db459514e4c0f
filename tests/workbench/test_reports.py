"""`--html` and `--compare`."""

import json
from html.parser import HTMLParser

import pytest
from helpers import ROOT, opkiln_command

import opkiln as ok
from opkiln.workbench.bench import baseline
from opkiln.workbench.bench import page as bench_page
from opkiln.workbench.bench.records import Entry, Role, Row

NASTY = "<script>alert('&')</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        assert tag not in ("script", "link") and not {"src", "href"} & set(dict(attributes))
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def timed(name, role, us, spread=0.01, **rest):
    low, high = us * (1 - spread), us * (1 + spread)
    return Entry(name, role, median_us=us, low_us=low, high_us=high, **rest)


def row(ours=100, theirs=100, spread=0.01, variant="a"):
    own = timed("opkiln", Role.OURS, ours, spread, variant=variant, default=True, backend="cuda")
    eager = timed("PyTorch", Role.EAGER, theirs)
    return Row("add", "cuda", (8,), "float32", "", False, [own, eager], 96, 8)


def test_the_page_has_every_part(tmp_path):
    page = tmp_path / "a page.html"
    command = "bench", "silu", "--backend", "cpu", "--variants", "--shape", "2^8..2^10", "--html"
    for _ in range(2):  # our own page may be replaced
        assert opkiln_command(*command, page).exit_code == 0
    parsed = Page(page)
    assert parsed.tags.count("svg") == 2 and parsed.tags.count("circle") == 12
    assert "opkiln cpu naive" in parsed.text and "float64" in parsed.text
    page.write_text("mine")
    assert "never overwritten" in str(opkiln_command(*command, page).exception)
    assert page.read_text() == "mine"
    assert "not a writable folder" in str(opkiln_command(*command, tmp_path / "x" / "y").exception)


def test_names_stay_text(tmp_path):
    own = row()
    own.note, own.bytes_per_second, own.flops_per_second = NASTY, 1e9, 1e9
    own.entries += [timed(NASTY, Role.GUEST, 5), Entry("wrong one", Role.GUEST, status="wrong")]
    changes = baseline.changes([own], [own])
    bench_page.write(tmp_path / "x.html", [own], {"cuda": NASTY}, {NASTY: NASTY}, changes)
    assert Page(tmp_path / "x.html").text.count(NASTY) > 6


def test_explain_shows_findings_beside_the_source(tmp_path):
    example = ROOT / "examples" / "cuda" / "transpose.cu"
    source = tmp_path / "<b>转置.cu"
    source.write_bytes(f"{example.read_text()}// 转置 {NASTY}\n".encode("gbk"))
    assert opkiln_command("explain", source, "--html", tmp_path / "x.html").exit_code == 0
    text = Page(tmp_path / "x.html").text
    assert f"// 转置 {NASTY}" in text and "<b>转置.cu" in text
    assert "63,488 bank conflicts" in text and text.count("warning: bank-conflict") == 2


@pytest.mark.parametrize(
    "new, change",
    [
        (row(120, variant="b"), "slower"),
        (row(80), "faster"),
        (row(104), "same"),
        (row(120, spread=0.2), "same"),
        (row(120, theirs=120), "same"),
        (row(100, theirs=50), "same"),
    ],
)
def test_a_change_must_stand_out_from_the_noise(new, change):
    assert [each.change for each in baseline.changes([row()], [new])] == [change]


@pytest.mark.parametrize("name", ["opkiln", "PyTorch", "opkiln, small pages"])
def test_a_users_function_is_treated_alike_under_any_name(name):
    def faulty(x):
        raise ValueError("mine")

    def right(x):
        return x.relu()

    faulty.__name__ = right.__name__ = name
    results = ok.bench("relu", faulty, right, shapes=[64], backends=["cpu"])
    entries = [(each["role"], each["status"]) for each in results.rows[0]["entries"]]
    assert entries == [("user", "failed"), ("user", "ok"), ("opkiln", "ok"), ("eager", "ok")]
    assert "without the huge pages" not in repr(results)


def test_compare(tmp_path):
    old = tmp_path / "old.json"
    command = "bench", "relu", "--backend", "cpu", "--shape", "64", "--json"
    document = json.loads(opkiln_command(*command).stdout)

    def compared(text, encoding="utf-8"):
        old.write_text(text, encoding)
        return opkiln_command(*command, "--compare", old)

    for us, change, status in [(1e-6, "slower", 1), (1e9, "faster", 0)]:
        document["results"][0]["entries"][0] |= {"median_us": us, "low_us": us, "high_us": us}
        result = compared(json.dumps(document), "utf-16")
        assert result.exit_code == status
        assert [each["change"] for each in json.loads(result.stdout)["changes"]] == [change]
    for fields, words in [
        ({"schema": 2}, "has schema 2"),
        ({"devices": {"cpu": "an abacus"}}, "measured on an abacus"),
        ({"results": []}, "no time for any"),
        ({"results": [{"op": 1}]}, "is not the output"),
    ]:
        assert words in str(compared(json.dumps(document | fields)).exception)


def test_the_saved_results_can_be_compared_with():
    for name in ("cpu", "h100"):
        rows = baseline.read(ROOT / "benchmarks" / "results" / f"{name}.json").rows
        assert {entry.role for row in rows for entry in row.entries} >= {Role.OURS, Role.EAGER}
        assert {each.change for each in baseline.changes(rows, rows)} == {"same"}
