"""The servers' flags, from the command line, a YAML file and the environment, checked in one place."""

import argparse
import difflib
import math
import os
from collections.abc import Iterable
from dataclasses import Field, fields
from functools import partial
from pathlib import Path
from typing import Any, get_args

from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.timeouts import PEER_TIMEOUT_S, WATCHDOG_TIMEOUT_S, check_order

CONFIG_VERSION = 1
SECRET_VARIABLES = {name: f"KVBATON_{name.upper()}" for name in ("api_key", "cluster_secret", "hicache_storage")}
_MIN_SECRET_CHARS = 16


_ENGINE = ("model", "compute", "parallel", "memory", "scheduling", "speculation", "transfer")
# The groups of flags that each command takes.
GROUPS = {
    "serve": ("network", "workers", *_ENGINE, "api"),
    "worker": ("role", "cluster", "network", *_ENGINE, "hosts", "sizing"),
    "router": ("cluster", "network", "api", "start"),
    "bootstrap": ("network",),
}
_METAVARS = {int: "N", float: "X", str: "TEXT"}
_FIELDS = {field.name: field for field in fields(ServerOptions)}


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def fields_of(command: str) -> list[Field[Any]]:
    return [field for group in GROUPS[command] for field in _FIELDS.values() if field.metadata["group"] == group]


def _value_type(field: Field[Any]) -> Any:
    """`int`, for both `int` and `int | None`."""
    return (get_args(field.type) or (field.type,))[0]


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), 1)
    return f"; did you mean {close[0]}?" if close else ""


def add_flags(parser: argparse.ArgumentParser, command: str) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line wins")
    groups = {name: parser.add_argument_group(name) for name in GROUPS[command]}
    for field in fields_of(command):
        rules, kind = field.metadata, _value_type(field)
        add = partial(groups[rules["group"]].add_argument, flag_name(field.name))
        if kind is bool:
            add(help=rules["help"], action="store_const", const="true")
            continue
        default = "" if field.default is None else f" (default: {field.default})"
        usual_metavar = "|".join(rules.get("choices", ())) or _METAVARS[kind]
        add(help=rules["help"] + default, metavar=rules.get("metavar", usual_metavar))


def _parse(field: Field[Any], text: str) -> Any:
    rules, kind = field.metadata, _value_type(field)
    if kind is bool:
        truths = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
        if text.lower() not in truths:
            raise ValueError(f"takes true or false, not {text!r}")
        return truths[text.lower()]
    if "choices" in rules:
        choice = rules.get("aliases", {}).get(text.lower(), text.lower())
        if choice not in rules["choices"]:
            raise ValueError(f"takes one of {', '.join(rules['choices'])}, not {text!r}")
        return choice
    if kind is str:
        if not text:
            raise ValueError("is empty")
        return text
    low, high = rules.get("low", -math.inf), rules.get("high", 2**40)
    try:
        if low <= kind(text) <= high:
            return kind(text)
    except ValueError:
        pass
    span = f"from {low} to {high}" if "high" in rules else f"of at least {low}"
    raise ValueError(f"takes a {'whole number' if kind is int else 'number'} {span}, not {text!r}")


def read_config(path: str) -> dict[str, tuple[str, str]]:
    """Each flag's text, and where it stands. Values are never typed by YAML's rules, so `007` stays as written."""
    import yaml

    try:
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} must hold lines of `flag: value`")
    values, seen = {}, set()
    for key, value in root.value if root else ():
        name = str(key.value).lstrip("-").replace("-", "_").lower()
        where = f"{path}, line {key.start_mark.line + 1}: {key.value}"
        if name not in _FIELDS and name != "version":
            known = [known.replace("_", "-") for known in _FIELDS]
            raise ValueError(f"{where} is not a flag{suggestion(name.replace('_', '-'), known)}")
        if name in seen or not isinstance(value, yaml.ScalarNode):
            raise ValueError(f"{where} takes one value")
        seen.add(name)
        if name == "version" and value.value != str(CONFIG_VERSION):
            raise ValueError(f"{where} is {value.value}, and this release reads version {CONFIG_VERSION}")
        if name != "version" and not value.tag.endswith(":null"):
            values[name] = value.value, where
    return values


def read_options(command: str, args: argparse.Namespace) -> ServerOptions:
    """A file may hold other commands' flags too, so that one file can describe a deployment."""
    given = read_config(args.config) if args.config else {}
    for name, variable in SECRET_VARIABLES.items():
        if os.environ.get(variable):
            given[name] = os.environ[variable], variable
    ours = {field.name for field in fields_of(command)}
    given |= {name: (getattr(args, name), flag_name(name)) for name in ours if getattr(args, name) is not None}
    values = {}
    for name, (text, where) in given.items():
        try:
            values[name] = _parse(_FIELDS[name], text)
        except ValueError as error:
            raise ValueError(f"{where} {error}") from None
    for name in ("bootstrap", "disaggregation_mode"):
        if name in ours and name not in values and not values.get("dry_run"):
            raise ValueError(f"{flag_name(name)} is required")
    if 0 < len(values.get("cluster_secret", "")) < _MIN_SECRET_CHARS:
        raise ValueError(f"the cluster secret must have at least {_MIN_SECRET_CHARS} characters")
    watchdog_timeout = values.get("watchdog_timeout", WATCHDOG_TIMEOUT_S) if "watchdog_timeout" in ours else math.inf
    check_order(values.get("peer_timeout", PEER_TIMEOUT_S), watchdog_timeout)
    return ServerOptions(**{name: value for name, value in values.items() if name in ours})


def command_line(command: str, options: ServerOptions) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment that give a child process these options. Secrets stay out of `ps`."""
    arguments, environment = [command], {}
    for field in fields_of(command):
        if (value := getattr(options, field.name)) == field.default:
            continue
        if field.name in SECRET_VARIABLES:
            environment[SECRET_VARIABLES[field.name]] = value
        else:
            arguments.append(flag_name(field.name) + ("" if value is True else f"={value}"))
    return arguments, environment
