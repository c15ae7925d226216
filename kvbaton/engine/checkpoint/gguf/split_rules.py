"""Says how each family's tokenizer splits a text into words. A GGUF file only names its rule."""

from typing import Any, NamedTuple


class SplitRule(NamedTuple):
    pre_tokenizers: tuple[dict[str, Any], ...]  # as `tokenizer.json` spells them
    takes_whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    is_tiktoken: bool = False  # the model is published with a tiktoken vocabulary, which has a reader of its own
    stop_tokens: tuple[str, ...] = ()  # these end a turn, though some files name only one of them


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_EACH_DIGIT = {"type": "Digits", "individual_digits": True}
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

# DeepSeek-V2 lists the letters that have a case. No Unicode property gives quite this set.
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_V2 = SplitRule(
    (
        _split("[\r\n]"),
        _split(f"\\s?[{_CASED_LETTERS}]+"),
        _split("\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"),
        _split(r"\s+$"),
        _split("[\u0800-\u9fa5\uac00-\ud7ff]+"),
        _EACH_DIGIT,
        BYTES,
    )
)
_DEEPSEEK_V3 = SplitRule(
    (
        _split(r"\p{N}{1,3}"),
        _split("[\u4e00-\u9fa5\u3040-\u30ff]+"),
        _split(r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES),
        BYTES,
    )
)
_GLM_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
_GLM = SplitRule(
    (_split(_GLM_WORDS + _SPACES), BYTES),
    takes_whole_words=True,
    stop_tokens=("<|endoftext|>", "<|user|>", "<|observation|>"),
)

# By `tokenizer.ggml.pre`.
SPLIT_RULES = {
    "deepseek-llm": _DEEPSEEK_V2,
    "deepseek-v3": _DEEPSEEK_V3,
    "joyai-llm": _DEEPSEEK_V3,  # llama.cpp's converter gives V4's tokenizer this name
    "glm4": _GLM,
    "glm5": _GLM,
    "kimi-k2": SplitRule((), is_tiktoken=True, stop_tokens=("<|im_end|>", "<|end_of_msg|>", "[EOS]")),
    "smollm": SplitRule((_EACH_DIGIT, BYTES | {"use_regex": True})),  # the default model's
}
