"""The served model's tokenizer, with its chat format. Every method may be called from any thread."""

import json
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvbaton.engine.checkpoint.checkpoint import write_text_files
from kvbaton.refusals import InputError
from kvbaton.text.control_tokens import BREAK, ESCAPE
from kvbaton.text.formats.chat_format import ChatFormat
from kvbaton.text.formats.registry import choose_format
from kvbaton.text.long_texts import encode_in_pieces
from kvbaton.text.markup import AnswerTags
from kvbaton.text.options import TextOptions
from kvbaton.text.request_rules import RequestRules
from kvbaton.text.sampling_defaults import read_sampling_defaults
from kvbaton.text.tiktoken_vocabulary import with_tokenizer_json

_BYTE_BY_CHAR = {char: byte for byte, char in bytes_to_unicode().items()}  # byte-level BPE's alphabet
# These special tokens must reach a client's own parser. DeepSeek's `tool▁` tokens are special only in a GGUF file.
_MARKUP = re.compile(r"think|tool_call|tool▁|arg_key|arg_value|DSML|<\|(open|close|sep)\|>")
# The classes that obeyed `add_bos_token` and `add_eos_token` in transformers 4, and so in their models' training.
_CLASSES_WITH_BOS_SETTING = re.compile("(Llama|CodeLlama|Gemma|Cohere|GPTNeoX)Tokenizer(Fast)?")

# These limit the cost of refusing a text that is too long.
_LONG_TEXT_BYTES = 512 << 10  # tokenising takes up to 400 times a text's size in memory
_PIECE_CHARS = 32 << 10  # so a long text is first counted in pieces of this size
_MAX_TOKENS_PER_CUT = 64  # cutting a text adds a token or two, by splitting a word or a special token
_HUGE_TEXT_CHARS = 2 << 20
_MAX_CHARS_PER_TOKEN = 10  # on average, in a huge text; prose and code have 3 to 5, and padding 64 or more
_FREE_CHARS = 128 << 10  # a huge text may begin with this much padding


class TextTooLongError(InputError):
    def __init__(self, context_length: int, detail: str) -> None:
        # OpenAI's words, which clients look for to know that they must shorten the history.
        super().__init__(f"This model's maximum context length is {context_length} tokens; {detail}")


def _load(files: dict[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        write_text_files(Path(folder), files)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    _apply_bos_and_eos_settings(tokenizer, json.loads(files.get("tokenizer_config.json", b"{}")))
    return tokenizer


def _apply_bos_and_eos_settings(tokenizer: Any, config: dict[str, Any]) -> None:
    """transformers 5 drops `add_bos_token` and `add_eos_token`, and DeepSeek-V3 asks for its BOS nowhere else."""
    has_settings = "add_bos_token" in config or "add_eos_token" in config
    obeyed_settings = _CLASSES_WITH_BOS_SETTING.fullmatch(str(config.get("tokenizer_class")))
    if not (has_settings and obeyed_settings):
        return
    # What tokenizer.json adds to a text decides any setting that the config leaves out.
    added = tokenizer.backend_tokenizer.encode("").ids
    tokenizer.add_bos_token = config.get("add_bos_token", tokenizer.bos_token_id in added)
    tokenizer.add_eos_token = config.get("add_eos_token", tokenizer.eos_token_id in added)


class ModelTokenizer:
    """Wraps transformers' tokenizer, and has the model's chat format.

    A checkpoint without `tokenizer.json` is served in token ids alone, and each of its tokens decodes to nothing.
    """

    def __init__(
        self,
        files: dict[str, bytes],
        *,
        model_name: str,
        model_type: str,
        vocab_size: int,
        eos_token_ids: tuple[int, ...],
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tool_format: str = "auto",
        sampling_defaults: dict[str, float] | None = None,
        experts_shape: tuple[int, int] | None = None,
        request_rules: RequestRules | None = None,
    ) -> None:
        files = with_tokenizer_json(files)
        self.model_name = model_name
        self.vocab_size = vocab_size
        self.eos_token_ids = eos_token_ids
        self.sampling_defaults = sampling_defaults or {}  # for the fields that a request leaves out
        self.experts_shape = experts_shape  # layers, and experts in each, if pages keep a token's routed experts
        self.request_rules = request_rules or RequestRules()
        self.definition = files.get("tokenizer.json", b"").decode()
        self.token_bytes = cache(self._token_bytes)
        self.added_ids: dict[str, int] = {}
        self.special_ids: set[int] = set()  # what `skip_special_tokens` skips
        self.answer_tags = AnswerTags()
        self._loaded = _load(files) if self.definition else None
        if self._loaded is not None:
            self._loaded.chat_template = chat_template or self._loaded.chat_template
            self._chat_format = choose_format(self._loaded, files, model_type, tool_format, chat_template_kwargs or {})
            self.answer_tags = self._chat_format.tags
            self._read_vocabulary(self._loaded)

    def _read_vocabulary(self, loaded: Any) -> None:
        backend = loaded.backend_tokenizer
        for id, token in backend.get_added_tokens_decoder().items():
            self.added_ids[token.content] = id
            if token.special and not _MARKUP.search(token.content):
                self.special_ids.add(id)
        decoder = json.loads(self.definition).get("decoder")
        self._is_byte_level = "ByteLevel" in json.dumps(decoder)  # it may be nested in a sequence of decoders
        self._max_token_chars = max(map(len, backend.get_vocab()))
        self._adds_bos = backend.encode("").ids[:1] == [loaded.bos_token_id]

    def require_text(self) -> None:
        if self._loaded is None:
            raise InputError("this checkpoint has no tokenizer.json, so it takes only prompts of token ids")

    @property
    def _tokenizer(self) -> Any:
        self.require_text()
        return self._loaded

    @property
    def chat_format(self) -> ChatFormat:
        self.require_text()
        return self._chat_format

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool = True) -> list[int]:
        """Refuses a text that is plainly over `max_tokens`, at little cost. The exact check is the caller's."""
        self.require_text()
        if self._is_plainly_over(text, max_tokens):
            raise TextTooLongError(max_tokens, f"{len(text)} characters cannot fit in that")
        return self._ids(text, add_special_tokens)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        if (
            ESCAPE in text or BREAK in text
        ):  # only a rendered chat can have these, and that brings its own special tokens
            control_tokens = self.chat_format.control_tokens
            return encode_in_pieces(lambda piece, _: control_tokens.encode(piece), text, add_special_tokens=False)
        return encode_in_pieces(self._plain_ids, text, add_special_tokens)

    def _plain_ids(self, text: str, add_special_tokens: bool) -> list[int]:
        backend = self._tokenizer.backend_tokenizer
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)  # releases the GIL
        ids: list[int] = encoding.ids
        # A prompt that a client made with the chat template has a BOS already, and must not get a second.
        has_own_bos = add_special_tokens and self._adds_bos and text.startswith(self._tokenizer.bos_token)
        return ids[1:] if has_own_bos else ids

    def _is_plainly_over(self, text: str, max_tokens: int) -> bool:
        """Counts a long text's tokens in pieces, so that the work can stop at the limit.

        The pieces' tokens differ from the whole text's at each cut, so they are only counted, and never kept.
        """
        if len(text) > max_tokens * self._max_token_chars:
            return True
        bytes_left = len(text.encode(errors="surrogatepass"))
        num_counted = 0
        min_tokens = 0  # that the text before `start` has, whatever the cuts have added
        for start in range(0, len(text), _PIECE_CHARS):
            fits_at_this_rate = min_tokens * len(text) <= max_tokens * start
            if fits_at_this_rate and bytes_left <= _LONG_TEXT_BYTES:  # the rest cannot add much, whatever it is
                return False
            piece = text[start : start + _PIECE_CHARS]
            bytes_left -= len(piece.encode(errors="surrogatepass"))
            num_tokens = len(self._ids(piece, add_special_tokens=False))
            num_counted += num_tokens
            min_tokens += num_tokens - _MAX_TOKENS_PER_CUT
            if min_tokens > max_tokens:
                return True
            is_mostly_padding = start > _FREE_CHARS + _MAX_CHARS_PER_TOKEN * num_counted
            if is_mostly_padding and len(text) > _HUGE_TEXT_CHARS:
                raise InputError(
                    f"a text of over {_HUGE_TEXT_CHARS} characters may average at most "
                    f"{_MAX_CHARS_PER_TOKEN} of them a token; this one is mostly padding"
                )
        return False

    def decode(self, tokens: list[int]) -> str:
        pieces = (self.token_bytes(token, index == 0) for index, token in enumerate(tokens))
        return b"".join(pieces).decode(errors="replace")

    def token_label(self, token: int) -> str:
        """Returns a token's name in logprobs. Part of a character is spelled as OpenAI does, so no names collide."""
        content = self.token_bytes(token)
        try:
            return content.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)

    def _token_bytes(self, token: int, at_start: bool = False) -> bytes:
        """At the start of a text, some tokenizers spell a token without its leading space."""
        if self._loaded is None:
            return b""
        backend = self._loaded.backend_tokenizer
        name: str = backend.id_to_token(token) or ""
        if not name or name in self.added_ids:
            return name.encode()
        if self._is_byte_level and all(char in _BYTE_BY_CHAR for char in name):
            return bytes(_BYTE_BY_CHAR[char] for char in name)
        if byte_fallback := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte_fallback[1])
        alone: str = backend.decode([token])
        if at_start:
            return alone.encode()
        twice: str = backend.decode([token, token])  # the second is spelled as it is inside a text
        return twice[len(alone) :].encode()


class ModelDescription(Protocol):
    """Has what a tokenizer needs to know of a model. A worker sends this to a router, which has no checkpoint."""

    name: str
    model_type: str
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    files: dict[str, bytes]
    experts_shape: tuple[int, int] | None


def make_tokenizer(description: ModelDescription, options: TextOptions, template: str | None) -> ModelTokenizer:
    """`template` is the content of the `--chat-template` file, which the caller has read and checked at its start."""
    return ModelTokenizer(
        description.files,
        model_name=description.name,
        model_type=description.model_type,
        vocab_size=description.vocab_size,
        eos_token_ids=description.eos_token_ids,
        chat_template=template,
        chat_template_kwargs=json.loads(options.default_chat_template_kwargs or "{}"),
        tool_format=options.tool_call_parser,
        sampling_defaults=read_sampling_defaults(description.files, options.sampling_defaults),
        experts_shape=description.experts_shape,
        request_rules=RequestRules.from_options(options),
    )
