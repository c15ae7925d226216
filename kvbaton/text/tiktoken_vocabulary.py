"""Makes an ordinary tokenizer from Kimi's vocabulary, which is a tiktoken file beside code that we do not run."""

import base64
import codecs
import json

from tokenizers import AddedToken, Tokenizer

from kvbaton.engine.checkpoint.checkpoint import TIKTOKEN_FILE
from kvbaton.refusals import InputError

_NUM_RESERVED = 256  # ids after the file's last, for control tokens

# The file does not say how text is split into words first. This is Kimi's rule: Han characters stand apart.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORD_PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def with_tokenizer_json(files: dict[str, bytes]) -> dict[str, bytes]:
    """Returns a checkpoint's text files, with a `tokenizer.json` if it has only tiktoken's."""
    if "tokenizer.json" in files or TIKTOKEN_FILE not in files:
        return files
    return files | {"tokenizer.json": read_tiktoken(files).to_str().encode()}


def read_tiktoken(files: dict[str, bytes]) -> Tokenizer:
    # Workers import this module too, and need transformers for no other kind of vocabulary.
    from transformers.convert_slow_tokenizer import TikTokenConverter

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(name: str) -> dict[bytes, int]:
            """The base class would need the `tiktoken` package and a file on disk. A router has neither."""
            return _read_ranks(files[name])

    tokenizer = Converter(TIKTOKEN_FILE, pattern=WORD_PATTERN).converted()
    _add_control_tokens(tokenizer, files)
    return tokenizer


def _read_ranks(content: bytes) -> dict[bytes, int]:
    """Each line has a token's bytes in base64, and its rank, which is its id too."""
    ranks = {}
    for number, line in enumerate(content.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise InputError(f"{TIKTOKEN_FILE}, line {number}: this is not a token in base64 and its rank") from None
    has_every_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not has_every_byte or sorted(ranks.values()) != list(range(len(ranks))):
        raise InputError(f"{TIKTOKEN_FILE} must have a token for every byte, and ranks from 0 with no gap")
    return ranks


def _add_control_tokens(tokenizer: Tokenizer, files: dict[str, bytes]) -> None:
    """Adds a token for each reserved id, since ids are given out in order. `tokenizer_config.json` names only some.

    The converter cannot add them, because it would make `<think>` and the like special.
    """
    listed = json.loads(files.get("tokenizer_config.json", b"{}")).get("added_tokens_decoder", {})
    named = {int(id): token for id, token in listed.items()}
    first = tokenizer.get_vocab_size()
    last = max([first + _NUM_RESERVED - 1, *named])
    added = []
    for id in range(first, last + 1):
        token = named.get(id, {"content": f"<|reserved_token_{id}|>"})
        added.append(AddedToken(token["content"], special=token.get("special", True), normalized=False))
    tokenizer.add_tokens(added)
    for id, token in named.items():
        if tokenizer.token_to_id(token["content"]) != id:
            raise InputError(
                f"{token['content']} has id {id} in tokenizer_config.json, which {TIKTOKEN_FILE} rules out"
            )
