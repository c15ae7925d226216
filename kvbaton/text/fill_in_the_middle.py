"""Writes the prompt that asks a model for the text between a prefix and a suffix."""

from typing import NamedTuple

from kvbaton.refusals import InputError
from kvbaton.text.tokenizer import ModelTokenizer


class _Markers(NamedTuple):
    """Names the tokens that come before the prefix, the suffix and the middle, in that order."""

    prefix: str
    suffix: str
    middle: str
    ends: tuple[str, ...] = ()  # besides EOS, the model may end the middle with one of these


def _deepseek(name: str) -> str:
    return f"<\uff5cfim\u2581{name}\uff5c>"


_SPELLINGS = (
    _Markers(_deepseek("begin"), _deepseek("hole"), _deepseek("end")),
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers(  # Qwen
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        ends=("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>"),
    ),
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>", ends=("<fim_pad>", "<file_sep>")),  # Granite
)


class FillInTheMiddle:
    """Knows a tokenizer's fill-in-the-middle tokens, and raises InputError if it has none."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        ids = tokenizer.added_ids
        for markers in _SPELLINGS:
            names = {markers.prefix, markers.suffix, markers.middle}
            if names <= ids.keys():
                break
        else:
            raise InputError("is not supported by this model, whose tokenizer has no fill-in-the-middle tokens")
        self._tokenizer = tokenizer
        self._markers = markers
        self._other_added_tokens = ids.keys() - names
        self.suffix_id = ids[markers.suffix]
        self.middle_id = ids[markers.middle]
        self.stop_token_ids = tuple(ids[name] for name in markers.ends if name in ids)

    def opening(self, add_special_tokens: bool) -> list[int]:
        """Returns what comes before the prefix: any BOS that the tokenizer adds, and the first marker."""
        marker = self._markers.prefix
        tokens = self._tokenizer.encode(marker, len(marker), add_special_tokens)
        return tokens[: tokens.index(self._tokenizer.added_ids[marker]) + 1]

    def encode(self, text: str, max_tokens: int) -> list[int]:
        """Tokenises a prefix or a suffix as it would be after a marker, and not as a text's start.

        A marker in the text stays text, or a file that mentions one would move the hole.
        """
        marker = self._markers.suffix
        escaped = self._tokenizer.chat_format.control_tokens.escape(text, keep=self._other_added_tokens)
        tokens = self._tokenizer.encode(marker + escaped, max_tokens, add_special_tokens=False)
        return tokens[tokens.index(self.suffix_id) + 1 :]
