"""The servers' flags, from the command line, a YAML file and the environment, checked in one place."""

import argparse
import difflib
import math
import os
from collections.abc import Iterable
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Any, get_args

from kvbaton.engine.options import EngineOptions, flag

CONFIG_VERSION = 1
SECRETS = {name: f"KVBATON_{name.upper()}" for name in ("api_key", "cluster_secret", "hicache_storage")}
_SHORTEST_SECRET = 16


@dataclass(frozen=True)
class Options(EngineOptions):
    host: str = flag("127.0.0.1", "network", "the address to listen on")
    port: int | None = flag(
        None, "network", "default: 30000 for HTTP, 8998 for bootstrap, any for a worker", low=0, high=65535
    )
    cluster_secret: str | None = flag(None, "network", "encrypts the control channels; or set KVBATON_CLUSTER_SECRET")
    drain_timeout: float = flag(30.0, "network", "seconds that SIGTERM waits for running requests", low=0)
    bootstrap: str | None = flag(None, "cluster", "the bootstrap service", metavar="HOST:PORT")

    prefill_workers: int = flag(1, "workers", "with 0, decode workers prefill for themselves", low=0, high=256)
    decode_workers: int = flag(1, "workers", "decode processes", low=1, high=256)

    prefill_tp_size: int | None = flag(None, "workers", "ranks in a prefill worker (default: --tp-size)", low=1)
    decode_tp_size: int | None = flag(None, "workers", "ranks in a decode worker (default: --tp-size)", low=1)

    node_rank: int = flag(0, "hosts", "which of those hosts this is", low=0)
    dist_init_addr: str | None = flag(None, "hosts", "where host 0 listens for the others", metavar="HOST:PORT")

    dry_run: bool = flag(False, "sizing", "print what this worker would need and hold, from its config alone")
    device_memory: float | None = flag(None, "sizing", "for each rank (default: this host's)", low=0.001, metavar="GB")
    prompt_rate: float = flag(10000.0, "sizing", "prompt tokens a second, for the link speed", low=0)

    disaggregation_mode: str | None = flag(None, "role", "this worker's role", choices=("prefill", "decode"))
    advertise_host: str | None = flag(None, "role", "the name or address at which others reach this worker")

    served_model_name: str | None = flag(None, "model", "the name in replies (default: --model-path)")
    disaggregation_transfer_backend: str = flag(
        "ucx", "transfer", "how pages travel", choices=("ucx", "tcp"), aliases={"nixl": "ucx"}
    )
    local_prefill_threshold: int = flag(
        0, "transfer", "decode prefills for itself up to this many missing tokens", low=0
    )
    hicache_size: float = flag(0.25, "memory", "host memory for pages that leave the pool", low=0, metavar="GB")
    hicache_storage: str | None = flag(
        None, "memory", "a page store that workers share: a folder or redis://", metavar="URL"
    )
    hicache_storage_size: float = flag(10.0, "memory", "the size limit of a folder store", low=1e-6, metavar="GB")

    api_key: str | None = flag(None, "api", "require this bearer token; or set KVBATON_API_KEY")
    chat_template: str | None = flag(None, "api", "a Jinja file to use instead of the checkpoint's", metavar="FILE")
    tool_call_parser: str = flag(
        "auto",
        "api",
        "the model's tool-call format; auto goes by its template",
        choices=("auto", "deepseekv32", "glm", "hermes"),
        aliases={"glm45": "glm", "glm47": "glm", "qwen25": "hermes"},
    )
    max_queued_requests: int = flag(1024, "api", "requests beyond the running ones, past which 429 is returned", low=0)
    min_workers: int = flag(1, "start", "report healthy only once this many workers have joined", low=1)


_ENGINE = ("model", "compute", "parallel", "memory", "scheduling", "speculation", "transfer")
GROUPS = {
    "serve": ("network", "workers", *_ENGINE, "api"),
    "worker": ("role", "cluster", "network", *_ENGINE, "hosts", "sizing"),
    "router": ("cluster", "network", "api", "start"),
    "bootstrap": ("network",),
}
_FIELDS = {field.name: field for field in fields(Options)}


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def fields_of(command: str) -> list[Field[Any]]:
    return [field for group in GROUPS[command] for field in _FIELDS.values() if field.metadata["group"] == group]


def _kind(field: Field[Any]) -> Any:
    return (get_args(field.type) or (field.type,))[0]


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), 1)
    return f"; did you mean {close[0]}?" if close else ""


def add_flags(parser: argparse.ArgumentParser, command: str) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line wins")
    groups = {name: parser.add_argument_group(name) for name in GROUPS[command]}
    for field in fields_of(command):
        rules, kind = field.metadata, _kind(field)
        if kind is bool:
            shape: dict[str, Any] = {"action": "store_const", "const": "true"}
        else:
            by_kind = "|".join(rules.get("choices", ())) or {int: "N", float: "X", str: "TEXT"}[kind]
            shape = {"metavar": rules.get("metavar", by_kind)}
        default = "" if field.default is None or kind is bool else f" (default: {field.default})"
        groups[rules["group"]].add_argument(spelled(field.name), help=rules["help"] + default, **shape)


def _parse(field: Field[Any], text: str) -> Any:
    rules, kind = field.metadata, _kind(field)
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
    raise ValueError(f"takes a {'whole ' * (kind is int)}number {span}, not {text!r}")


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
            raise ValueError(
                f"{where} is not a flag{suggestion(name.replace('_', '-'), (spelled(n)[2:] for n in _FIELDS))}"
            )
        if name in seen or not isinstance(value, yaml.ScalarNode):
            raise ValueError(f"{where} takes one value")
        seen.add(name)
        if name == "version" and value.value != str(CONFIG_VERSION):
            raise ValueError(f"{where} is {value.value}, and this release reads version {CONFIG_VERSION}")
        if name != "version" and not value.tag.endswith(":null"):
            values[name] = value.value, where
    return values


def read_options(command: str, args: argparse.Namespace) -> Options:
    """A file may hold other commands' flags too, so that one file can describe a deployment."""
    given = read_config(args.config) if args.config else {}
    given |= {name: (os.environ[variable], variable) for name, variable in SECRETS.items() if os.environ.get(variable)}
    ours = {field.name for field in fields_of(command)}
    given |= {name: (getattr(args, name), spelled(name)) for name in ours if getattr(args, name) is not None}
    values = {}
    for name, (text, where) in given.items():
        try:
            values[name] = _parse(_FIELDS[name], text)
        except ValueError as error:
            raise ValueError(f"{where} {error}") from None
    for name in ("bootstrap", "disaggregation_mode"):
        if name in ours and name not in values and not values.get("dry_run"):
            raise ValueError(f"{spelled(name)} is required")
    if 0 < len(values.get("cluster_secret", "")) < _SHORTEST_SECRET:
        raise ValueError(f"the cluster secret must have at least {_SHORTEST_SECRET} characters")
    return Options(**{name: value for name, value in values.items() if name in ours})


def command_line(command: str, options: Options) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment that give a child process these options. Secrets stay out of `ps`."""
    arguments, environment = [command], {}
    for field in fields_of(command):
        if (value := getattr(options, field.name)) == field.default:
            continue
        if field.name in SECRETS:
            environment[SECRETS[field.name]] = value
        else:
            arguments.append(spelled(field.name) + ("" if value is True else f"={value}"))
    return arguments, environment
