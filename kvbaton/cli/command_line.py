"""Parses a server's command line with argparse, and writes one for a child process."""

import argparse
import json
import re
from dataclasses import Field
from typing import Any, NamedTuple, NoReturn

from kvbaton.cli import foreign_flags
from kvbaton.cli.flag_table import FIELDS, GROUPS, SECRET_VARIABLES, fields_of, takes_list, value_type
from kvbaton.cli.settings import Setting, field_name, flag_name
from kvbaton.refusals import InputError
from kvbaton.server.options import ServerOptions

DESCRIPTIONS = {
    "serve": "run a router, a bootstrap service and workers on this host",
    "bootstrap": "run the bootstrap service, through which the other processes find each other",
    "worker": "run one prefill or decode worker",
    "router": "run the OpenAI-compatible HTTP server",
    "run-batch": "answer a file of requests in OpenAI's batch format; run again, it resumes",
}

_METAVARS = {int: "N", float: "X", str: "TEXT"}
_FLAG = re.compile(r"--?[A-Za-z]")  # so that -1 is a value


class Parser(argparse.ArgumentParser):
    """Raises InputError where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


class _AppendSetting(argparse.Action):
    """Records each use of a flag, in order, and spelled as it was typed."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        assert option_string is not None
        spelling, _, _ = option_string.partition("=")
        if not isinstance(values, list):
            values = [values]
        if self.const is not None:
            values = [self.const, *values]
        namespace.settings.append(Setting(field_name(spelling), values, spelling))


class CommandLine(NamedTuple):
    settings: list[Setting]
    stray_words: list[str]  # which belong to no flag


def parse_command_line(command: str, words: list[str]) -> CommandLine:
    """Prints the help and exits if `words` ask for that."""
    parser = _make_parser(command)
    _add_other_spellings(parser, command, words)
    parsed, stray_words = parser.parse_known_args(words, argparse.Namespace(settings=[], model=None))
    if parsed.model is not None:
        stray_words.insert(0, parsed.model)
    line = CommandLine(parsed.settings, stray_words)
    names_model = any(foreign_flags.our_name(setting.name) == "model_path" for setting in line.settings)
    if "model" in GROUPS[command] and not names_model:
        return _with_positional_model(line)
    return line


def _make_parser(command: str) -> Parser:
    parser = Parser(prog=f"kvbaton {command}", description=DESCRIPTIONS[command], allow_abbrev=False)
    if "model" in GROUPS[command]:
        parser.add_argument("model", nargs="?", metavar="MODEL", help="the same as --model-path")
        parser.epilog = "vLLM's and SGLang's common flags are understood too."
    parser.add_argument(
        "--config", action=_AppendSetting, metavar="FILE", help="a YAML file of flags; the command line wins"
    )
    sections = {group: parser.add_argument_group(group) for group in GROUPS[command]}
    for field in fields_of(command):
        sections[field.metadata["group"]].add_argument(
            flag_name(field.name),
            action=_AppendSetting,
            nargs=_nargs(field.name),
            const=True if value_type(field) is bool else None,
            metavar=_metavar(field),
            help=_help(field),
        )
    return parser


def _add_other_spellings(parser: Parser, command: str, words: list[str]) -> None:
    """Adds, hidden from the help, each flag in `words` that the parser lacks.

    These cannot be listed beforehand. A flag may have underscores, capitals or one dash, and vLLM's may end in any
    `.key`. Unknown flags are added too, so that `OptionReader` reports them together with the other problems.
    """
    known = {"-h", "--help", "--config", *(flag_name(field.name) for field in fields_of(command))}
    for word in filter(_FLAG.match, words):
        spelling, has_value, value = word.partition("=")
        name = field_name(spelling)
        nargs = _nargs(name)
        const: bool | str | None = None
        # argparse allows neither `--switch=false` nor `--api-key=k1 k2`, so there the whole word becomes the flag.
        if has_value and (nargs == 0 or name == "api_key"):
            spelling = word
            const = value
            nargs = "*" if name == "api_key" else 0
        elif nargs == 0:
            const = True
        if spelling not in known:
            known.add(spelling)
            parser.add_argument(
                spelling, action=_AppendSetting, dest="settings", nargs=nargs, const=const, help=argparse.SUPPRESS
            )


def _nargs(name: str) -> Any:
    """Returns argparse's `nargs` for a flag of ours, of vLLM's or SGLang's, or of nobody's. None means one value."""
    field = FIELDS.get(foreign_flags.our_name(name))
    if field and takes_list(field):
        return "+"
    if field:
        return 0 if value_type(field) is bool else None
    if name in ("config", "speculative_config"):
        return None
    if name in foreign_flags.IGNORED_SWITCHES:
        return 0
    if foreign_flags.is_always_ignored(name):
        return "?"
    return "*"  # the flag will be refused, and its values should not be reported as well


def _metavar(field: Field[Any]) -> str | None:
    if "metavar" in field.metadata:
        return field.metadata["metavar"]
    if "choices" in field.metadata:
        return "|".join(field.metadata["choices"])
    return _METAVARS.get(value_type(field))


def _help(field: Field[Any]) -> str:
    if value_type(field) is bool or field.default in (None, ()):
        return field.metadata["help"]
    return f"{field.metadata['help']} (default: {field.default})"


def _with_positional_model(line: CommandLine) -> CommandLine:
    """Takes the first word that belongs to no flag as the model.

    `--api-key` takes several keys only if the model is named elsewhere, so that `--api-key KEY MODEL` works.
    """
    settings = list(line.settings)
    stray_words = list(line.stray_words)
    for index, setting in enumerate(settings):
        if setting.name == "api_key" and not stray_words:
            key, *stray_words = setting.values
            settings[index] = setting._replace(values=[key])
    if stray_words:
        model = stray_words.pop(0)
        settings.append(Setting("model_path", [model], repr(model)))
    return CommandLine(settings, stray_words)


def write_command_line(command: str, options: ServerOptions) -> tuple[list[str], dict[str, str]]:
    """Returns the arguments and the environment that give a child process these options.

    Secrets go in the environment, where `ps` does not show them.
    """
    arguments = [command]
    environment = {}
    for field in fields_of(command):
        value = getattr(options, field.name)
        if value == field.default:
            continue
        flag = flag_name(field.name)
        if field.name in SECRET_VARIABLES:
            environment[SECRET_VARIABLES[field.name]] = json.dumps(value) if takes_list(field) else value
        elif takes_list(field):
            arguments += [flag, *value]
        elif value is True:
            arguments.append(flag)
        else:
            arguments.append(f"{flag}={value}")
    return arguments, environment
