"""Merges a server's flags from config files, the environment and the command line, and reports all their problems."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from kvbaton.cli import foreign_flags
from kvbaton.cli.command_line import parse_command_line
from kvbaton.cli.config_file import CONFIG_VERSION, read_config_file
from kvbaton.cli.flag_table import FIELDS, GROUPS, SECRET_VARIABLES, checked_value, fields_of, options_class, takes_list
from kvbaton.cli.hints import hint
from kvbaton.cli.settings import Setting, field_name, flag_name
from kvbaton.refusals import InputError
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.generations import MAX_VERSION_CHARS
from kvbaton.server.protocol.timeouts import PEER_TIMEOUT_S, WATCHDOG_TIMEOUT_S, check_order

_MIN_SECRET_CHARS = 16
_ORIGIN = re.compile(r"\*|[A-Za-z][\w+.-]*://[\w.:\[\]-]+/?", re.ASCII)  # any other would never match a browser's


@dataclass
class _Source:
    """Stands for one config file, the environment, or the command line."""

    is_shared: bool  # whether the source may hold other commands' flags too
    names: set[str] = field(default_factory=set)  # of the options that the source has set so far


class OptionReader:
    """Gathers one command's options, and every problem that they have.

    The sources are each config file, the environment and the command line, and a later source wins. Within one source,
    a repeated flag that takes a list adds to that list.
    """

    def __init__(self, command: str) -> None:
        self._command = command
        self._own_names = {field.name for field in fields_of(command)}
        self._values: dict[str, Any] = {}
        self._given_names: set[str] = set()  # including those whose value was refused
        self._problems: list[str] = []
        self.ignored: list[str] = []  # vLLM's and SGLang's flags that mean nothing here
        self.overridden: list[str] = []  # a notice for each value that the command line itself has replaced

    def read(self, words: list[str]) -> ServerOptions:
        """Reads a command line, the config files that it names, and the environment."""
        line = parse_command_line(self._command, words)
        self._read_sources(line.settings, os.environ)
        self._problems += [f"{word!r} follows no flag that takes it" for word in line.stray_words]
        return self._finish()

    def read_keywords(self, keywords: Mapping[str, Any]) -> ServerOptions:
        """Reads flags that have Python values, and no environment. A value of None leaves its flag out."""
        settings = [
            Setting(field_name(keyword), [value], flag_name(keyword))
            for keyword, value in keywords.items()
            if value is not None
        ]
        self._read_sources(settings, environment={})
        return self._finish()

    def _read_sources(self, settings: list[Setting], environment: Mapping[str, str]) -> None:
        for setting in settings:
            if setting.name == "config":
                for path in setting.values:
                    self._read_file(path)
        self._read_environment(environment)
        source = _Source(is_shared=False)
        for setting in settings:
            if setting.name != "config":
                self._take(setting, source)

    def _read_file(self, path: str) -> None:
        try:
            settings = read_config_file(path)
        except (ValueError, OSError) as error:
            self._problems.append(str(error))
            return
        source = _Source(is_shared=True)
        for setting in settings:
            if setting.name != "version":
                self._take(setting, source)
            elif setting.values != [str(CONFIG_VERSION)]:
                found = f"{setting.where} is {' '.join(setting.values)}"
                self._problems.append(f"{found}, and this release reads version {CONFIG_VERSION}")

    def _read_environment(self, environment: Mapping[str, str]) -> None:
        source = _Source(is_shared=True)
        for name, variable in SECRET_VARIABLES.items():
            if environment.get(variable):
                self._take(Setting(name, [environment[variable]], variable), source)

    def _take(self, written: Setting, source: _Source) -> None:
        settings = []
        with self._recording_problem(written):
            settings = foreign_flags.expand(written)
        for setting in settings:
            if foreign_flags.is_ignored(setting):
                self.ignored.append(flag_name(setting.name))
                continue
            with self._recording_problem(setting):
                self._set(foreign_flags.translate(setting), source)

    def _set(self, setting: Setting, source: _Source) -> None:
        name = setting.name
        self._check_name(name, source)
        self._given_names.add(name)
        value = checked_value(FIELDS[name], setting.values)
        if name in source.names:
            value = self._repeated_value(name, value, source)
        source.names.add(name)
        self._values[name] = value

    def _repeated_value(self, name: str, value: Any, source: _Source) -> Any:
        """Returns the value of a flag that this source has set before."""
        earlier = self._values[name]
        if takes_list(FIELDS[name]):
            return earlier + value
        if source.is_shared:
            raise InputError("takes one value, and an earlier line has set it")
        if value != earlier:  # scripts put a user's flags after their own, so the last one wins, as in vLLM
            if name in SECRET_VARIABLES:
                raise InputError("takes one value, and is given twice")
            self.overridden.append(f"{flag_name(name)} is given twice, and {value} replaces {earlier}")
        return value

    @contextmanager
    def _recording_problem(self, setting: Setting) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self._problems.append(f"{setting.where} {error}")

    def _check_name(self, name: str, source: _Source) -> None:
        stem, has_dot, _ = name.partition(".")
        if has_dot and stem in FIELDS:
            raise InputError("takes one value")
        if name not in FIELDS:
            known = [*FIELDS, *foreign_flags.ALIASES, *foreign_flags.TRANSLATED, *foreign_flags.IGNORED, "config"]
            prefix = "" if source.is_shared else "--"
            raise InputError(f"is not a flag{hint(name, known, prefix)}")
        if name not in self._own_names and not source.is_shared:
            group = FIELDS[name].metadata["group"]
            commands = [f"`kvbaton {command}`" for command, groups in GROUPS.items() if group in groups]
            raise InputError(f"is for {' and '.join(commands)}, not `kvbaton {self._command}`")

    def _finish(self) -> ServerOptions:
        problems = [*self._problems, *self._missing_flags(), *_other_problems(self._values), *self._timeout_problems()]
        if not problems:
            own_values = {name: value for name, value in self._values.items() if name in self._own_names}
            return options_class(self._command)(**own_values)
        if len(problems) == 1:
            raise InputError(problems[0])
        error = InputError(f"the flags have {len(problems)} problems:")
        for problem in problems:
            error.add_note(problem)
        raise error

    def _missing_flags(self) -> Iterator[str]:
        if "dry_run" in self._own_names and self._values.get("dry_run"):
            return
        for name in ("bootstrap", "disaggregation_mode", "input_file", "output_file"):
            if name in self._own_names and name not in self._given_names:
                yield f"{flag_name(name)} is required"

    def _timeout_problems(self) -> Iterator[str]:
        peer_timeout = self._values.get("peer_timeout", PEER_TIMEOUT_S)
        watchdog_timeout = math.inf
        if "watchdog_timeout" in self._own_names:
            watchdog_timeout = self._values.get("watchdog_timeout", WATCHDOG_TIMEOUT_S)
        try:
            check_order(peer_timeout, watchdog_timeout)
        except ValueError as error:
            yield str(error)


def _other_problems(values: dict[str, Any]) -> Iterator[str]:
    """Checks the rules that a field's type, range and choices cannot state."""
    if "cluster_secret" in values and len(values["cluster_secret"]) < _MIN_SECRET_CHARS:
        yield f"the cluster secret must have at least {_MIN_SECRET_CHARS} characters"
    if values.get("open_admin_routes") and "admin_api_key" in values:
        yield "--open-admin-routes and --admin-api-key contradict each other"
    if len(values.get("weight_version", "")) > MAX_VERSION_CHARS:
        yield f"--weight-version may have at most {MAX_VERSION_CHARS} characters"
    for origin in values.get("allowed_origins", ()):
        if not _ORIGIN.fullmatch(origin):
            yield f"--allowed-origins takes * or the likes of https://example.com, not {origin!r}"
    endpoint = values.get("otlp_traces_endpoint")
    if endpoint and not re.match(r"https?://[^/]", endpoint):
        yield "--otlp-traces-endpoint takes the likes of http://collector:4318; gRPC is not spoken"
