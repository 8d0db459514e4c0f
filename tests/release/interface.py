"""Describe the public Python names, commands and schemas as data, and compare two descriptions."""

import dataclasses
import importlib
import inspect
import typing

import torch
import typer

import opkiln
from opkiln.cli import app
from opkiln.core import registry

MODULES = ("opkiln", "opkiln.nn", "opkiln.paddle", "opkiln.authoring")
_BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def python_names(module_name):
    """Map each public name of a module, and each member of its classes, to a description."""
    module = importlib.import_module(module_name)
    values = {name: getattr(module, name) for name in module.__all__}
    if module is opkiln:
        # These classes have no public name, but callers read the objects that they are given.
        for name in ("kernels", "acceleration_report", "bench"):
            returned = typing.get_type_hints(values[name])["return"]
            values[f"{name}()"] = next(iter(typing.get_args(returned)), returned)
    found = {}
    for name, value in values.items():
        if inspect.isclass(value):
            found |= _class(name, value, is_constructed=not name.endswith("()"))
        else:
            found[name] = {"parameters": parameters_of(value)} if callable(value) else {}
    return {f"{module_name}.{name}": description for name, description in found.items()}


def _class(name, kind, is_constructed):
    own = [each for each in kind.__mro__ if each.__module__.startswith("opkiln")]
    foreign_base = next(each for each in kind.__mro__ if each not in own)
    found = {name: {"base": foreign_base.__name__}}
    if is_constructed and any({"__init__", "__new__"} & vars(each).keys() for each in own):
        found[name]["parameters"] = parameters_of(kind)
    members = [member for each in own for member in vars(each)]
    if dataclasses.is_dataclass(kind):
        members += [field.name for field in dataclasses.fields(kind)]
    for member in (each for each in members if not each.startswith("_")):
        value = getattr(kind, member, None)
        is_method = inspect.isfunction(value)
        found[f"{name}.{member}"] = {"parameters": parameters_of(value)} if is_method else {}
    return found


def parameters_of(function):
    """Return each parameter as [name, kind], followed by its default if it has one."""
    return [
        [p.name, p.kind.name] + ([] if p.default is p.empty else [repr(p.default)])
        for p in inspect.signature(function).parameters.values()
    ]


def broken_names(released, present):
    """Say how each released name has changed in a way that could break a caller."""
    problems = []
    for name, old in released.items():
        if name not in present:
            problems.append(f"{name} is gone")
            continue
        new = present[name]
        if old.get("base") not in (None, "object", new.get("base")):
            problems.append(f"{name} is no longer a {old['base']}")
        if "parameters" in old:
            changes = _broken_parameters(old["parameters"], new.get("parameters", []))
            problems += [f"{name}: {change}" for change in changes]
    return problems


def _broken_parameters(old, new):
    present = {name: (at, kind, default) for at, (name, kind, *default) in enumerate(new)}
    for position, (name, kind, *default) in enumerate(old):
        if name not in present:
            yield f"{name} is gone"
            continue
        new_position, new_kind, new_default = present.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} was {kind} and is {new_kind}"
        elif kind in (*_BY_POSITION, "VAR_POSITIONAL") and new_position != position:
            yield f"{name} has moved"
        elif default and new_default != default:
            yield f"the default of {name} was {default[0]}"
    for name, (_, kind, default) in present.items():
        if not default and not kind.startswith("VAR_"):
            yield f"{name} is new and has no default"


def commands(command=None, name="opkiln"):
    """Map each command, each of its flags and each position of its arguments to a description."""
    command = command or typer.main.get_command(app)
    found = {name: {}}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        facts = {
            "required": parameter.required,
            "repeats": parameter.multiple or parameter.nargs == -1,
            "takes_value": not getattr(parameter, "is_flag", False),
            "default": parameter.default,
        }
        if parameter in arguments:
            found[f"{name} #{arguments.index(parameter) + 1}"] = facts
        else:
            found |= {f"{name} {flag}": facts for flag in parameter.opts + parameter.secondary_opts}
    for word, subcommand in getattr(command, "commands", {}).items():
        found |= commands(subcommand, f"{name} {word}")
    return found


def broken_commands(released, present):
    """Say how each released command has changed in a way that could break a script."""
    problems = [f"{name} is gone" for name in released if name not in present]
    for name, new in present.items():
        old = released.get(name)
        is_of_released_command = name.rpartition(" ")[0] in released
        if new.get("required") and is_of_released_command and not (old and old["required"]):
            problems.append(f"{name} has become required")
        elif old and old["repeats"] and not new["repeats"]:
            problems.append(f"{name} can no longer be repeated")
        elif old and any(old[fact] != new[fact] for fact in ("takes_value", "default")):
            problems.append(f"{name} was {old} and is {new}")
    return problems


def schemas():
    """Map each operator that an exported program may hold to the schema that PyTorch has for it."""
    return {
        op.name: str(getattr(getattr(torch.ops.opkiln, op.base), op.overload)._schema)
        for op in registry.operators()
        if not op.base.endswith("_grad")
    }
