"""Writes the usual text files, such as `tokenizer.json`, from a GGUF file's metadata."""

import base64
import json
from typing import Any

import numpy as np

from kvbaton.engine.checkpoint.gguf.header import Strings
from kvbaton.engine.checkpoint.gguf.metadata import Metadata
from kvbaton.engine.checkpoint.gguf.split_rules import BYTES, SPLIT_RULES
from kvbaton.refusals import InputError

Json = dict[str, Any]

# These are values of `token_type`.
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
_UNUSED = 5  # pads the vocabulary to the embedding's size

_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# The keys of `generation_config.json`, by theirs under `general.sampling`.
_SAMPLING_KEYS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


def has_vocabulary(metadata: Metadata) -> bool:
    return metadata.get("tokenizer.ggml.model", str, "none") not in ("none", "no_vocab")


class Vocabulary:
    """A byte-level BPE vocabulary. Making one checks all but the merges, which only `text_files` needs."""

    def __init__(self, metadata: Metadata, vocab_size: int) -> None:
        self._metadata = metadata
        self._keys = keys = metadata.under("tokenizer.ggml")
        model = keys.get("model", str)
        if model != "gpt2":
            raise InputError(f"{keys.prefix}model is {model[:80]!r}, and only 'gpt2' (byte-level BPE) is supported")
        rule_name = keys.get("pre", str)
        if rule_name not in SPLIT_RULES:
            raise InputError(f"{keys.prefix}pre is {rule_name[:80]!r}, not one of {', '.join(SPLIT_RULES)}")
        self._rule = SPLIT_RULES[rule_name]
        self._types = keys.get("token_type", np.ndarray)
        num_tokens = keys.get("tokens", Strings).count
        if not 0 < num_tokens == len(self._types) <= vocab_size:
            raise InputError(
                f"it has {num_tokens:,} tokens, {len(self._types):,} token types and {vocab_size:,} embeddings"
            )
        tokens = self._decode("tokens")
        is_added = np.isin(self._types, (_UNKNOWN, _CONTROL, _USER_DEFINED))
        self._added = {id: tokens[id] for id in np.flatnonzero(is_added).tolist()}
        self._named_ids = {key: keys.get(key, int) for key in ("bos_token_id", *_STOP_KEYS) if key in keys}
        for key, id in self._named_ids.items():
            if not 0 <= id < num_tokens:
                raise InputError(f"{keys.prefix}{key} is {id}, and it has only {num_tokens:,} tokens")

    def _decode(self, key: str) -> list[str]:
        try:
            return self._keys.get(key, Strings).decode()
        except UnicodeDecodeError as error:
            raise InputError(f"{self._keys.prefix}{key} has {error.object[:80]!r}, which is not UTF-8") from None

    def generation_config(self) -> Json:
        stop_ids = [self._named_ids[key] for key in _STOP_KEYS if key in self._named_ids]
        stop_ids += [id for id, token in self._added.items() if token in self._rule.stop_tokens]
        config: Json = {"eos_token_id": list(dict.fromkeys(stop_ids))}
        sampling = self._metadata.under("general.sampling")
        config |= {ours: sampling.get(theirs, float) for theirs, ours in _SAMPLING_KEYS.items() if theirs in sampling}
        if "top_k" in sampling:
            config["top_k"] = sampling.get("top_k", int)
        return config

    def text_files(self) -> dict[str, bytes]:
        tokens = self._decode("tokens")
        settings = self._tokenizer_config(tokens)
        files = {"generation_config.json": _to_json(self.generation_config())}
        if self._rule.is_tiktoken:
            files["tiktoken.model"] = self._tiktoken_model(tokens)
            settings["added_tokens_decoder"] = {id: self._added_token(id) for id in self._added}
        else:
            files["tokenizer.json"] = _to_json(self._tokenizer_json(tokens))
        files["tokenizer_config.json"] = _to_json(settings)
        if template := self._metadata.get("tokenizer.chat_template", str, ""):
            files["chat_template.jinja"] = template.encode()
        return files

    def _tokenizer_config(self, tokens: list[str]) -> Json:
        # DeepSeek's own checkpoints name this class, which is one that obeys `add_bos_token`.
        settings: Json = {"tokenizer_class": "LlamaTokenizerFast"}
        for end in ("bos", "eos"):
            id = self._named_ids.get(f"{end}_token_id")
            if id is not None:
                settings[f"{end}_token"] = tokens[id]
                settings[f"add_{end}_token"] = self._keys.get(f"add_{end}_token", bool, False)
        return settings

    def _added_token(self, id: int) -> Json:
        matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {"content": self._added[id], "special": bool(self._types[id] != _USER_DEFINED)} | matching

    def _tokenizer_json(self, tokens: list[str]) -> Json:
        # Added tokens are in the model's vocabulary too, since they could not otherwise keep any gaps in their ids.
        num_used = int(np.flatnonzero(self._types != _UNUSED).max(initial=-1)) + 1
        ids = {token: id for id, token in enumerate(tokens[:num_used])}
        if len(ids) < num_used:
            twice = next(token for id, token in enumerate(tokens) if ids[token] != id)
            raise InputError(f"{self._keys.prefix}tokens has {twice[:80]!r} twice")
        merges = self._decode("merges")
        for merge in merges:
            left, _, right = merge.partition(" ")
            if left not in ids or right not in ids or left + right not in ids or " " in right:
                raise InputError(f"{self._keys.prefix}merges has {merge[:80]!r}, which joins no two tokens into one")
        return {
            "version": "1.0",
            "added_tokens": [{"id": id} | self._added_token(id) for id in self._added],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": self._rule.pre_tokenizers},
            "decoder": BYTES,
            "model": {"type": "BPE", "ignore_merges": self._rule.takes_whole_words, "vocab": ids, "merges": merges},
        }

    def _tiktoken_model(self, tokens: list[str]) -> bytes:
        """Undoes llama.cpp's conversion. A token's id is its rank, so the merges say nothing more."""
        byte_by_char = _byte_alphabet()
        lines = []
        for id in np.flatnonzero(self._types == _NORMAL).tolist():
            try:
                content = bytes(map(byte_by_char.__getitem__, tokens[id]))
            except KeyError:
                raise InputError(f"{self._keys.prefix}tokens has {tokens[id][:80]!r}, which spells no bytes") from None
            lines.append(b"%s %d\n" % (base64.b64encode(content), id))
        return b"".join(lines)


def _byte_alphabet() -> dict[str, int]:
    """Returns the byte that each character spells. Those bytes that are not visible are spelled from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + number): byte for number, byte in enumerate(others)}


def _to_json(content: Json) -> bytes:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
