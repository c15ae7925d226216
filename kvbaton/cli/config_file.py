"""Reads the YAML file that `--config` names."""

import json
from pathlib import Path

import yaml

from kvbaton.cli.flag_table import JSON_FLAGS
from kvbaton.cli.settings import Setting, field_name
from kvbaton.refusals import InputError

CONFIG_VERSION = 1


def read_config_file(path: str) -> list[Setting]:
    """Returns a setting for each line. Values are not typed by YAML's rules, so `007` stays as written."""
    content = Path(path).expanduser().read_bytes()
    try:
        root = yaml.compose(content, yaml.SafeLoader)
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} must hold lines of `flag: value`")
        settings = []
        for key, value in root.value:
            settings += _read_entry(path, key, value)
        return settings
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None


def _read_entry(path: str, key: yaml.Node, value: yaml.Node) -> list[Setting]:
    """Reads one top-level entry.

    A mapping that is given to a JSON flag becomes the JSON object that it spells. The keys of any other mapping are
    joined to the flag's name with a dot, as vLLM writes them on a command line.
    """

    def setting(spelling: str, named_by: yaml.Node, values: list[str]) -> Setting:
        line = named_by.start_mark.line + 1
        return Setting(field_name(spelling), values, f"{path}, line {line}: {spelling}")

    spelling = str(key.value)
    if not isinstance(value, yaml.MappingNode):
        return [] if _is_null(value) else [setting(spelling, key, _scalars(value))]
    if field_name(spelling) in JSON_FLAGS:
        mapping = yaml.safe_load(yaml.serialize(value))
        return [setting(spelling, key, [json.dumps(mapping, default=str)])]
    return [
        setting(f"{spelling}.{inner_key.value}", inner_key, _scalars(inner_value))
        for inner_key, inner_value in value.value
        if not _is_null(inner_value)
    ]


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _scalars(node: yaml.Node) -> list[str]:
    """Returns the texts of a scalar or of a list of scalars. Anything nested deeper counts as no value."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        return []
    return [item.value for item in items]
