"""Tokenizers with each family's markup tokens, and a chat answer's way through the parser and the grammar."""

import json
import re
from functools import cache
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from kvbaton.text.chat_parser import ChatParser
from kvbaton.text.detokenizer import Detokenizer
from kvbaton.text.formats.registry import CALL_FORMATS
from kvbaton.text.tokenizer import ModelTokenizer

EOS = 256
PLAIN_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


def deepseek(text):
    """Spells DeepSeek's tokens from a keyboard: `<[User]>`, `<[tool_sep]>`, and `@` for its DSML token."""
    pieces = text.replace("]>", "<[").split("<[")
    pieces[1::2] = ["<\uff5c" + name.replace("_", "\u2581") + "\uff5c>" for name in pieces[1::2]]
    return "".join(pieces).replace("@", "\uff5cDSML\uff5c")


@cache
def model(tool_format="auto", tokens=(), template=PLAIN_TEMPLATE, model_type="deepseek_v32", files=()):
    """A token for each byte, and these tokens, which are not special, as in the real vocabularies."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|start|>"])
    backend.add_tokens([AddedToken(token, normalized=False) for token in tokens])
    return ModelTokenizer(
        {"tokenizer.json": backend.to_str().encode(), **dict(files)},
        model_name="m",
        model_type=model_type,
        vocab_size=backend.get_vocab_size(),
        eos_token_ids=(EOS,),
        chat_template=template,
        tool_format=tool_format,
    )


def model_for(tool_format, has_tokens=True):
    call_format = CALL_FORMATS[tool_format]
    tokens = dict.fromkeys((*call_format.tags.tokens, *call_format.tokens))
    return model(tool_format, tuple(tokens) if has_tokens else ())


def tagged(tool_format, text):
    """Spells `<think>` and `</think>` as the format does."""
    tags = CALL_FORMATS[tool_format].tags
    return text.replace("<think>", tags.think_open).replace("</think>", tags.think_close)


def xtml(text):
    """Spells Kimi K3's tags from a keyboard: `[tag key="value">`, `[/tag>`, and `$` for the end of a message."""
    text = re.sub(r"\[(/?)([a-z][^][>]*)>", lambda tag: f"<|{'close' if tag[1] else 'open'}|>{tag[2]}<|sep|>", text)
    return text.replace("$", "<|end_of_msg|>")


def encode(tokenizer, text):
    return tokenizer.encode(text, 1 << 20, add_special_tokens=False)


def spell(text):
    """In ordinary tokens, whatever the text holds."""
    return [token for char in text for token in encode(model(), char)]


class Answer(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple = ()  # names, and arguments as text
    is_whole: bool = False

    def parsed_calls(self):
        assert self.is_whole, self
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def add_up(parser, pieces):
    texts, calls = {"reasoning": "", "content": ""}, []
    for index, piece in enumerate([*pieces, ""]):
        for kind, text in parser.feed(piece, last=index == len(pieces)):
            if kind == "call":
                calls.append((text, ""))
            elif kind == "arguments":
                calls[-1] = (calls[-1][0], calls[-1][1] + text)
            else:
                texts[kind] += text
    return Answer(**texts, calls=tuple(calls), is_whole=parser.has_only_whole_calls)


def detokenized(tokenizer, config, tokens):
    detokenizer = Detokenizer(tokenizer, continues_text=False, markup=config.markup)
    return [*map(detokenizer.add, tokens), detokenizer.add(None, last=True)]


def parse(tokenizer, rules, written):
    """`written` is a text or tokens. The answer must be the same a token at a time as all at once."""
    config = tokenizer.chat_format.parser_config(rules)
    pieces = detokenized(tokenizer, config, encode(tokenizer, written) if isinstance(written, str) else written)
    answer = add_up(ChatParser(config), pieces)
    assert add_up(ChatParser(config), ["".join(pieces)]) == answer
    return answer


@cache
def _grammar_tokenizer(tokenizer):
    return LLTokenizer(tokenizer.definition, tokenizer.vocab_size, EOS)


def matcher(tokenizer, rules):
    made = LLMatcher(_grammar_tokenizer(tokenizer), tokenizer.chat_format.grammar(rules), log_level=0)
    made.compute_bitmask()
    if made.is_error():
        raise ValueError(made.get_error())
    return made


def allowed_tokens(matcher):
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    assert not matcher.is_error(), matcher.get_error()
    return np.flatnonzero(bits).tolist()


def allows(tokenizer, rules, written):
    """By the masks, as a worker would find."""
    walk = matcher(tokenizer, rules)
    for token in [*(encode(tokenizer, written) if isinstance(written, str) else written), EOS]:
        if token not in allowed_tokens(walk):
            return False
        walk.consume_token(token)
    return True
