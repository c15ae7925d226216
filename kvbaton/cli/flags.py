"""The servers' flags, from the command line, a YAML file and the environment, checked in one place."""

import argparse
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import Field, fields
from functools import partial
from typing import Any, get_args, get_origin

from kvbaton.cli import foreign_flags
from kvbaton.cli.hints import hint
from kvbaton.cli.settings import Setting, from_command_line, from_file, parse_json_object, split_list
from kvbaton.refusals import InputError
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.generations import MAX_VERSION_CHARS
from kvbaton.server.protocol.timeouts import PEER_TIMEOUT_S, WATCHDOG_TIMEOUT_S, check_order

CONFIG_VERSION = 1
_SECRETS = ("api_key", "admin_api_key", "cluster_secret", "hicache_storage")
SECRET_VARIABLES = {name: f"KVBATON_{name.upper()}" for name in _SECRETS}
_MIN_SECRET_CHARS = 16
_ORIGIN = re.compile(r"\*|[A-Za-z][\w+.-]*://[\w.:\[\]-]+/?", re.ASCII)  # any other would never match a browser's

_ENGINE = ("model", "weights", "compute", "parallel", "memory", "scheduling", "speculation", "transfer")
# The groups of flags that each command takes.
GROUPS = {
    "serve": ("network", "workers", *_ENGINE, "api", "tracing"),
    "worker": ("role", "cluster", "network", *_ENGINE, "hosts", "sizing", "probes", "tracing"),
    "router": ("cluster", "network", "api", "start", "tracing"),
    "bootstrap": ("network", "state", "probes"),
}
_METAVARS = {int: "N", float: "X", str: "TEXT"}
_FIELDS = {field.name: field for field in fields(ServerOptions)}
_JSON_FLAGS = {name for name, field in _FIELDS.items() if field.metadata.get("metavar") == "JSON"}


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def fields_of(command: str) -> list[Field[Any]]:
    return [field for group in GROUPS[command] for field in _FIELDS.values() if field.metadata["group"] == group]


def _value_type(field: Field[Any]) -> Any:
    """`int`, for both `int` and `int | None`."""
    return (get_args(field.type) or (field.type,))[0]


def _is_list(field: Field[Any]) -> bool:
    return get_origin(field.type) is tuple


def add_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Only for `--help`. argparse stops at the first problem, so `OptionReader` does the reading."""
    if "model" in GROUPS[command]:
        parser.add_argument("model", nargs="?", metavar="MODEL", help="the same as --model-path")
        parser.epilog = "vLLM's and SGLang's common flags are understood too."
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line wins")
    groups = {name: parser.add_argument_group(name) for name in GROUPS[command]}
    for field in fields_of(command):
        rules, kind = field.metadata, _value_type(field)
        add = partial(groups[rules["group"]].add_argument, flag_name(field.name))
        if kind is bool:
            add(help=rules["help"], action="store_const", const="true")
            continue
        default = "" if field.default in (None, ()) else f" (default: {field.default})"
        nargs = "+" if _is_list(field) else None
        usual_metavar = "|".join(rules.get("choices", ())) or _METAVARS[kind]
        add(help=rules["help"] + default, metavar=rules.get("metavar", usual_metavar), nargs=nargs)


def _parse(field: Field[Any], text: str) -> Any:
    rules, kind = field.metadata, _value_type(field)
    if kind is bool:
        truths = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
        if text.lower() not in truths:
            raise InputError(f"takes true or false, not {text!r}")
        return truths[text.lower()]
    if "choices" in rules:
        choice = rules.get("aliases", {}).get(text.lower(), text.lower())
        if choice not in rules["choices"]:
            raise InputError(f"takes one of {', '.join(rules['choices'])}, not {text!r}")
        return choice
    if kind is str:
        if not text:
            raise InputError("is empty")
        if field.name in _JSON_FLAGS:
            parse_json_object(text)
        return text
    low, high = rules.get("low", -math.inf), rules.get("high", 2**40)
    try:
        if low <= kind(text) <= high:
            return kind(text)
    except ValueError:
        pass
    span = f"from {low} to {high}" if "high" in rules else f"of at least {low}"
    raise InputError(f"takes a {'whole number' if kind is int else 'number'} {span}, not {text!r}")


def _parse_values(field: Field[Any], values: list[str]) -> Any:
    if _is_list(field):
        items = [item for value in values if value != "[]" for item in split_list(value)]
        if not items and field.name == "api_key":  # as from `--api-key $UNSET`, which must not leave the API open
            raise InputError("takes at least one key")
        return tuple(_parse(field, item) for item in items)
    if len(values) != 1:
        raise InputError("takes one value")
    return _parse(field, values[0])


def _max_values(name: str) -> float:
    """A flag that will be refused takes all that follows it, so that no value of its own is reported too."""
    if name == "api_key":  # the next word may be the model, so `_read_command_line` decides about further keys
        return 1
    if field := _FIELDS.get(foreign_flags.ALIASES.get(name, name)):
        return math.inf if _is_list(field) else 0 if _value_type(field) is bool else 1
    if foreign_flags.is_switch(name):
        return 0
    is_known = name in ("config", "speculative_config", *foreign_flags.TRANSLATED)
    return 1 if is_known or foreign_flags.is_ignored(Setting(name, ["1"], "")) else math.inf


class _Source:
    """One config file, the environment or the command line."""

    def __init__(self, is_shared: bool) -> None:
        self.is_shared = is_shared  # it may hold other commands' flags too
        self.names: set[str] = set()  # of the options that it has set so far


class OptionReader:
    """Gathers one command's options, and every problem that they have.

    The sources are each config file, the environment and the command line, and a later source wins. Within one source,
    a repeated flag that takes a list adds to that list.
    """

    def __init__(self, command: str) -> None:
        self._command = command
        self._ours = {field.name for field in fields_of(command)}
        self._values: dict[str, Any] = {}
        self._given: set[str] = set()  # even if its value was refused
        self._problems: list[str] = []
        self.ignored: list[str] = []  # vLLM's and SGLang's flags that mean nothing here
        self.overridden: list[str] = []  # values that the command line itself has replaced

    def read(self, words: list[str]) -> ServerOptions:
        settings = from_command_line(words, _max_values)
        for setting in settings:
            if setting.name == "config":
                self._read_file(setting)
        self._read_environment()
        self._read_command_line([setting for setting in settings if setting.name != "config"])
        self._check_together()
        if not self._problems:
            return ServerOptions(**{name: value for name, value in self._values.items() if name in self._ours})
        if len(self._problems) == 1:
            raise InputError(self._problems[0])
        error = InputError(f"the flags have {len(self._problems)} problems:")
        for problem in self._problems:
            error.add_note(problem)
        raise error

    def _read_file(self, config: Setting) -> None:
        if not config.values:
            return self._problems.append("--config takes a file")
        try:
            settings = from_file(config.values[0], _JSON_FLAGS)
        except (ValueError, OSError) as error:
            return self._problems.append(str(error))
        source = _Source(is_shared=True)
        for setting in settings:
            if setting.name != "version":
                self._take(setting, source)
            elif setting.values != [str(CONFIG_VERSION)]:
                found = f"{setting.where} is {' '.join(setting.values)}"
                self._problems.append(f"{found}, and this release reads version {CONFIG_VERSION}")

    def _read_environment(self) -> None:
        source = _Source(is_shared=True)
        for name, variable in SECRET_VARIABLES.items():
            if os.environ.get(variable):
                self._take(Setting(name, [os.environ[variable]], variable), source)

    def _read_command_line(self, settings: list[Setting]) -> None:
        """The first word that follows no flag is the model. After that, such words may go on a list of API keys."""
        source = _Source(is_shared=False)
        names_model = any(foreign_flags.ALIASES.get(each.name, each.name) == "model_path" for each in settings)
        has_model = names_model or "model_path" not in self._ours
        previous = ""
        for setting in settings:
            if not setting.name and not has_model:
                setting = setting._replace(name="model_path")
                has_model = True
            elif not setting.name and previous == "api_key":
                setting = Setting("api_key", setting.values, "--api-key")
            previous = setting.name
            if setting.name:
                self._take(setting, source)
            else:
                self._problems.append(f"{setting.where} follows no flag that takes it")

    def _take(self, written: Setting, source: _Source) -> None:
        settings = []
        with self._reporting(written):
            settings = foreign_flags.expand(written)
        for setting in settings:
            if foreign_flags.is_ignored(setting):
                self.ignored.append(flag_name(setting.name))
                continue
            with self._reporting(setting):
                name, values, _ = foreign_flags.translate(setting)
                self._check_name(name, source.is_shared)
                self._given.add(name)
                value = _parse_values(_FIELDS[name], values)
                if name in source.names:
                    value = self._repeat(name, value, source)
                source.names.add(name)
                self._values[name] = value

    def _repeat(self, name: str, value: Any, source: _Source) -> Any:
        """Returns the value of a flag that this source has set before."""
        earlier = self._values[name]
        if _is_list(_FIELDS[name]):
            return earlier + value
        if source.is_shared:
            raise InputError("takes one value, and an earlier line has set it")
        if value != earlier:  # scripts put a user's flags after their own, so the last one wins, as in vLLM
            if name in SECRET_VARIABLES:
                raise InputError("takes one value, and is given twice")
            self.overridden.append(f"{flag_name(name)} is given twice, and {value} replaces {earlier}")
        return value

    @contextmanager
    def _reporting(self, setting: Setting) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self._problems.append(f"{setting.where} {error}")

    def _check_name(self, name: str, shared: bool) -> None:
        if name.partition(".")[0] in _FIELDS and "." in name:
            raise InputError("takes one value")
        if name not in _FIELDS:
            known = [*_FIELDS, *foreign_flags.ALIASES, *foreign_flags.TRANSLATED, *foreign_flags.IGNORED, "config"]
            raise InputError(f"is not a flag{hint(name, known, prefix='' if shared else '--')}")
        if name not in self._ours and not shared:
            takers = " and ".join(f"`kvbaton {command}`" for command in GROUPS if _FIELDS[name] in fields_of(command))
            raise InputError(f"is for {takers}, not `kvbaton {self._command}`")

    def _check_together(self) -> None:
        values = self._values
        for name in ("bootstrap", "disaggregation_mode"):
            if name in self._ours and name not in self._given and not values.get("dry_run"):
                self._problems.append(f"{flag_name(name)} is required")
        if 0 < len(values.get("cluster_secret", "")) < _MIN_SECRET_CHARS:
            self._problems.append(f"the cluster secret must have at least {_MIN_SECRET_CHARS} characters")
        if values.get("open_admin_routes") and "admin_api_key" in values:
            self._problems.append("--open-admin-routes and --admin-api-key contradict each other")
        if len(values.get("weight_version", "")) > MAX_VERSION_CHARS:
            self._problems.append(f"--weight-version may have at most {MAX_VERSION_CHARS} characters")
        for origin in values.get("allowed_origins", ()):
            if not _ORIGIN.fullmatch(origin):
                self._problems.append(f"--allowed-origins takes * or the likes of https://example.com, not {origin!r}")
        if not re.match(r"https?://[^/]", values.get("otlp_traces_endpoint", "http://unset")):
            self._problems.append("--otlp-traces-endpoint takes the likes of http://collector:4318; gRPC is not spoken")
        has_watchdog = "watchdog_timeout" in self._ours
        watchdog_timeout = values.get("watchdog_timeout", WATCHDOG_TIMEOUT_S) if has_watchdog else math.inf
        try:
            check_order(values.get("peer_timeout", PEER_TIMEOUT_S), watchdog_timeout)
        except ValueError as error:
            self._problems.append(str(error))


def command_line(command: str, options: ServerOptions) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment that give a child process these options. Secrets stay out of `ps`."""
    arguments, environment = [command], {}
    for field in fields_of(command):
        if (value := getattr(options, field.name)) == field.default:
            continue
        if field.name in SECRET_VARIABLES:
            environment[SECRET_VARIABLES[field.name]] = json.dumps(value) if _is_list(field) else value
        elif _is_list(field):
            arguments += [flag_name(field.name), *value]
        else:
            arguments.append(flag_name(field.name) + ("" if value is True else f"={value}"))
    return arguments, environment
