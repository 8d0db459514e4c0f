"""Programs written for a release keep working: names may be added, but not removed or changed."""

import importlib.util
import json

import pytest
from release import documents, interface

_QUICK = ("list", "bench", "bench --compare", "cache info", "cache clear", "problems")
_QUICK += ("problems --init", "warm", "tune", "check", "judge", "judge --batch")


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


@pytest.mark.parametrize("module", interface.MODULES)
def test_python_names(release, module):
    if module == "opkiln.paddle" and not importlib.util.find_spec("paddle"):
        pytest.skip("needs paddlepaddle")
    submodules = tuple(f"{each}." for each in interface.MODULES if each.startswith(f"{module}."))
    released = {
        name: description
        for name, description in recorded(release, "python").items()
        if name.startswith(f"{module}.") and not name.startswith(submodules)
    }
    assert released
    assert interface.broken_names(released, interface.python_names(module)) == []


def test_commands_and_flags(release):
    assert interface.broken_commands(recorded(release, "commands"), interface.commands()) == []


def test_schemas(release):
    released, present = recorded(release, "schemas"), interface.schemas()
    assert {"attention.stats", "max_pool2d.taps"} <= released.keys()
    assert {name: present.get(name) for name in released} == released


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in _QUICK else [pytest.mark.full])
        for name in documents.COMMAND_LINES
    ],
)
def test_json_fields(release, name, tmp_path):
    if not (released := recorded(release, "fields").get(name)):
        pytest.skip("this form of the command is newer than the release")
    assert documents.broken_fields(released, documents.fields_of_command(name, tmp_path)) == []


def test_every_command_with_json_has_its_fields_recorded():
    lines = [f"opkiln {line} " for line in documents.COMMAND_LINES.values()]
    having = [name[: -len("--json")] for name in interface.commands() if name.endswith(" --json")]
    assert having
    assert [name for name in having if not any(line.startswith(name) for line in lines)] == []


@pytest.mark.parametrize(
    "function, problem",
    [
        (lambda x, dim=-1, *, out=None: 0, None),
        (lambda x, dim=-1, new=0, *, out=None, newer=0: 0, None),
        (lambda x=0, dim=-1, out=None: 0, None),
        (lambda x, dim=-1: 0, "out is gone"),
        (lambda x, axis=-1, *, out=None: 0, "dim is gone"),
        (lambda x, new=0, dim=-1, *, out=None: 0, "dim has moved"),
        (lambda x, *, dim=-1, out=None: 0, "dim was POSITIONAL_OR_KEYWORD and is KEYWORD_ONLY"),
        (lambda x, dim=0, *, out=None: 0, "the default of dim was -1"),
        (lambda x, dim=-1, *, new, out=None: 0, "new is new and has no default"),
    ],
)
def test_parameters_may_only_be_added(function, problem):
    released = {"f": {"parameters": interface.parameters_of(lambda x, dim=-1, *, out=None: 0)}}
    present = {"f": {"parameters": interface.parameters_of(function)}}
    assert interface.broken_names(released, present) == ([f"f: {problem}"] if problem else [])
    assert interface.broken_names(released, {}) == ["f is gone"]


def test_flags_may_only_be_added():
    present = interface.commands()
    flag = present["opkiln tune --budget"]
    assert interface.broken_commands(present, present | {"opkiln tune --new": flag}) == []
    for change in ({"required": True}, {"default": 21}, {"takes_value": False}):
        assert interface.broken_commands(present, present | {"opkiln tune --budget": flag | change})
    assert interface.broken_commands(present | {"opkiln old": {}}, present) == [
        "opkiln old is gone"
    ]


def test_fields_may_only_be_added():
    def broken(document):
        released = documents.fields_of({"rows": [{"us": 1.5}]})
        return documents.broken_fields(released, documents.fields_of(document))

    assert broken({"rows": [{"us": 2, "new": ""}], "more": 1}) == []
    assert broken({"rows": [{"ms": 1.5}]}) == ["rows[].us is gone"]
    assert broken({"rows": [{"us": "1.5"}]}) == ["rows[].us was number and is string"]
