"""Kimi's vocabulary is a file of tiktoken's, beside code that we do not run. This makes an ordinary tokenizer of it."""

import base64
import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from kvbaton.engine.checkpoint.checkpoint import TIKTOKEN_FILE
from kvbaton.refusals import InputError

_NUM_RESERVED = 256  # ids after the file's last, for control tokens

# The file does not say how text is cut into words first. This is Kimi's rule: Han characters stand apart.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORD_PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_RESPELLED = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}


def with_tokenizer_json(files: dict[str, bytes]) -> dict[str, bytes]:
    """A checkpoint's text files, with a `tokenizer.json` if it has only tiktoken's."""
    if "tokenizer.json" in files or TIKTOKEN_FILE not in files:
        return files
    return files | {"tokenizer.json": read_tiktoken(files).to_str().encode()}


def read_tiktoken(files: dict[str, bytes]) -> Tokenizer:
    ranks = _read_ranks(files[TIKTOKEN_FILE])
    # tiktoken takes a word whole if it can. Otherwise it joins the two neighbours that make the token of lowest rank.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(WORD_PATTERN), behavior="isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    _add_control_tokens(tokenizer, files)
    return tokenizer


def _read_ranks(content: bytes) -> dict[str, int]:
    """Each line has a token's bytes in base64, and its rank, which is its id too."""
    ranks = {}
    for number, line in enumerate(content.removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True).decode("latin-1").translate(_RESPELLED)] = int(rank)
        except ValueError:
            raise InputError(f"{TIKTOKEN_FILE}, line {number}: this is not a token in base64 and its rank") from None
    has_every_byte = ranks.keys() >= set(pre_tokenizers.ByteLevel.alphabet())
    if not has_every_byte or sorted(ranks.values()) != list(range(len(ranks))):
        raise InputError(f"{TIKTOKEN_FILE} must have a token for every byte, and ranks from 0 with no gap")
    return ranks


def _add_control_tokens(tokenizer: Tokenizer, files: dict[str, bytes]) -> None:
    """`tokenizer_config.json` names some of the reserved ids. All are added, since ids are given out in order."""
    listed = json.loads(files.get("tokenizer_config.json", b"{}")).get("added_tokens_decoder", {})
    named = {int(id): token for id, token in listed.items()}
    first = tokenizer.get_vocab_size()
    ids = range(first, max([first + _NUM_RESERVED - 1, *named]) + 1)
    tokens = [named.get(id, {"content": f"<|reserved_token_{id}|>"}) for id in ids]
    tokenizer.add_tokens([AddedToken(t["content"], special=t.get("special", True), normalized=False) for t in tokens])
    for id, token in named.items():
        if tokenizer.token_to_id(token["content"]) != id:
            raise InputError(
                f"{token['content']} has id {id} in tokenizer_config.json, which {TIKTOKEN_FILE} rules out"
            )
