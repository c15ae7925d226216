"""What a checkpoint's configs say about its quantization, once `quantization_config.py` has accepted them.

A real tensor's format is told by its header. A `Scheme` stands in where there are no headers: before a download, in
`--dry-run`, and for dummy weights. Imports no torch.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvbaton.engine.checkpoint.block_formats import IntegerFormat
from kvbaton.engine.checkpoint.formats import (
    E4M3,
    FLOAT,
    FP8,
    FP8_32,
    FP8_ROWS,
    IDS,
    SMALL_FP8_BLOCK,
    BlockFormat,
    WeightFormat,
)
from kvbaton.engine.checkpoint.tensor_spec import TensorSpec
from kvbaton.engine.checkpoint.weight_files import Headers
from kvbaton.refusals import InputError

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


class Rule(NamedTuple):
    modules: re.Pattern[str]  # matches the start of the names of the modules that it is for
    format: BlockFormat | None  # None leaves those modules out of the rules that follow


@dataclass(frozen=True)
class Scheme:
    usual_formats: tuple[WeightFormat, ...] = ()  # FP8 or FP8_32, and MXFP4, for the tensors that families quantize
    rules: tuple[Rule, ...] = ()  # the first that matches a module counts
    quant_method: str = ""  # a key of INTEGER_FORMATS, if there are packed integers

    @property
    def has_block_formats(self) -> bool:
        return any(rule.format for rule in self.rules)

    @property
    def group_sizes(self) -> tuple[int, ...]:
        return tuple(rule.format.group_size for rule in self.rules if isinstance(rule.format, IntegerFormat))

    def annotate(self, headers: Headers) -> Headers:
        """Adds to the headers of packed integers, and of FP8 in small blocks, what only the config says about them."""
        known: dict[str, dict[str, Any]] = {"I32": {"quant_method": self.quant_method, "group_sizes": self.group_sizes}}
        if FP8_32 in self.usual_formats:
            known[E4M3] = {"group_sizes": (SMALL_FP8_BLOCK,)}
        return {name: header._replace(**known.get(header.dtype, {})) for name, header in headers.items()}

    def expected_formats(self, tensors: dict[str, TensorSpec]) -> dict[str, WeightFormat]:
        """Returns the formats that these tensors would have. A layer's experts are taken to be stored alike."""
        formats: dict[str, WeightFormat] = {}
        for name, spec in tensors.items():
            in_first_expert = formats.get(_as_first_expert(name)) if spec.expert else None
            formats[name] = in_first_expert or self._expected_format(name, spec)
        return formats

    def _expected_format(self, name: str, spec: TensorSpec) -> WeightFormat:
        if spec.ids_below:
            return IDS
        if spec.quantized_as is FLOAT:
            return FLOAT
        if spec.quantized_as is FP8_ROWS:
            return FP8_ROWS if FP8_32 in self.usual_formats else FLOAT
        module = name.removesuffix(".weight")
        spellings = (module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1))
        for rule in self.rules:
            if any(map(rule.modules.match, spellings)):
                if rule.format:
                    return rule.format
                break
        if spec.quantized_as in self.usual_formats:
            return spec.quantized_as
        return next((each for each in (FP8, FP8_32) if each in self.usual_formats), FLOAT)


def make_rule(patterns: Iterable[str], as_regex: Callable[[str], str], weight_format: BlockFormat | None) -> Rule:
    """Makes a rule from a config's list of modules, in which each tool has its own kind of pattern."""
    distinct = dict.fromkeys(map(_as_first_expert, patterns))  # a list may name every expert
    try:
        return Rule(re.compile("|".join(f"(?:{as_regex(each)})" for each in distinct) or "(?!)"), weight_format)
    except re.error as error:
        raise InputError(f"a pattern of modules is not valid: {error}") from None


def for_all_modules(weight_format: BlockFormat) -> Rule:
    return Rule(re.compile(""), weight_format)


def _as_first_expert(name: str) -> str:
    return _EXPERT_NUMBER.sub("0", name)
