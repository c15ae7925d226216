"""The served model's tokenizer and chat template. Every method may be called from any thread."""

import inspect
import json
import re
import tempfile
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvbaton.engine.models.checkpoint import TEXT_FILES
from kvbaton.server.protocol.messages import Description

_BYTES = {char: byte for byte, char in bytes_to_unicode().items()}
_MARKUP = re.compile("think|tool_call|arg_key|arg_value|DSML")  # special tokens that the answer's parsers must see
_RESERVED = set(inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters) - {"documents"}


def read_template(path: str | None) -> str | None:
    if path is None:
        return None
    template = Path(path).expanduser().read_text(encoding="utf-8-sig")
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
            re.sub(r"{%-? (end)?generation -?%}", "", template)
        )
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"{path}, line {error.lineno}: {error.message}") from None
    return template


class ModelText:
    """A checkpoint without `tokenizer.json` is served in token ids alone, and its text is empty."""

    def __init__(self, description: Description, template: str | None = None, tool_format: str = "auto") -> None:
        self.name, self.vocab_size, self.eos_token_ids = (
            description.name,
            description.vocab_size,
            description.eos_token_ids,
        )
        self._source, self._tokenizer = description.files.get("tokenizer.json"), None
        self.piece = cache(self._piece)
        self.hidden: set[int] = set()
        self.added: dict[str, int] = {}
        if self._source:
            with tempfile.TemporaryDirectory() as folder:
                for name in set(TEXT_FILES) & set(description.files):
                    (Path(folder) / name).write_bytes(description.files[name])
                self._tokenizer = tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
            self._backend = tokenizer.backend_tokenizer
            self._backend.no_truncation()
            self._backend.no_padding()
            tokenizer.chat_template = template = template or tokenizer.chat_template
            added = self._backend.get_added_tokens_decoder()
            self.added = {token.content: id for id, token in added.items()}
            self.hidden = {id for id, token in added.items() if token.special and not _MARKUP.search(token.content)}
            self._byte_level = "ByteLevel" in json.dumps(json.loads(self._source).get("decoder"))
            self._longest = max(map(len, self._backend.get_vocab()))
        by_template = (("DSML", "deepseekv32"), ("<arg_key>", "glm"), ("<tool_call>", "hermes"))
        usual = "glm" if description.model_type == "glm_moe_dsa" else "deepseekv32"
        detected = next((name for marker, name in by_template if marker in str(template)), usual)
        self.tool_format = detected if tool_format == "auto" else tool_format

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise ValueError("this checkpoint has no tokenizer.json, so it takes only prompts of token ids")
        return self._tokenizer

    @cached_property
    def grammar_tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        return LLTokenizer(self.tokenizer.backend_tokenizer.to_str(), self.vocab_size, list(self.eos_token_ids) or None)

    def encode(self, text: str, context: int, special_tokens: bool = True) -> list[int]:
        backend = self.tokenizer.backend_tokenizer
        if len(text) > context * self._longest:
            raise ValueError(f"{len(text)} characters cannot fit in the maximum context length of {context} tokens")
        return list(backend.encode_batch_fast([text], add_special_tokens=special_tokens)[0].ids)  # releases the GIL

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any], **options: Any) -> str:
        if not self.tokenizer.chat_template:
            raise ValueError("this checkpoint has no chat template; start the server with --chat-template")
        if reserved := _RESERVED & set(variables):
            raise ValueError(f"chat_template_kwargs cannot set {min(reserved)}")
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options, **variables))
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template refused them: {error}") from None

    def _piece(self, token: int, first: bool = False) -> bytes:
        """A token's bytes. Some tokenizers spell the first of a text without its leading space."""
        name = self._backend.id_to_token(token) if self._tokenizer is not None else None
        if name is None or name in self.added:
            return (name or "").encode()
        if self._byte_level and all(char in _BYTES for char in name):
            return bytes(_BYTES[char] for char in name)
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        alone: str = self._backend.decode([token])
        return (alone if first else self._backend.decode([token, token])[len(alone) :]).encode()

    def decode(self, tokens: list[int]) -> str:
        return b"".join(self.piece(token, index == 0) for index, token in enumerate(tokens)).decode(errors="replace")

    def label(self, token: int) -> str:
        """How logprobs name a token. Parts of a character are spelled as OpenAI does, so that no two collide."""
        try:
            return self.piece(token).decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.piece(token))
