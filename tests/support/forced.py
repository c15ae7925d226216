"""Makes real workers write the answers that a test gives them.

    forced.script.add("weather", '<tool_call>{"name": "now", "arguments": {}}</tool_call>')
    forced.script.add("12:30", "It is half past twelve.")  # the newest line that matches a prompt wins

Only the logits that go into the sampler are changed. A token depends on nothing but its sequence's tokens, so an
answer survives a migration. If a grammar forbids a token of the script, the request ends with a 400 that says so.
"""

import json
from functools import cached_property

import torch
from tokenizers import Tokenizer

from kvbaton.engine.errors import ErrorKind, SequenceError
from tests.support import tiny

# Renders all that a conversation can hold, with calls in Hermes's format.
TEMPLATE = """\
{% if tools %}<|start|>tools
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}Call one inside <tool_call></tool_call>.<|end|>{% endif %}
{% for m in messages %}<|start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
</tool_call>{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% if enable_thinking %}<think>{% endif %}{% endif %}"""


def call(name, /, **arguments):
    """As a model with `TEMPLATE` writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def write_checkpoint(folder, context_length):
    """One narrow layer, since its logits are never used, and prompts with tools are long at a token for each byte."""
    model = tiny.write_checkpoint(folder, "small", max_position_embeddings=context_length, index_n_heads=2)
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": TEMPLATE}))
    return model


def _read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _append_line(path, value):
    with path.open("a") as file:
        file.write(json.dumps(value) + "\n")


class Script:
    """What the workers of one deployment are to write. A prompt that no line matches is left to the model."""

    def __init__(self, folder):
        self._lines, self._prompts = folder / "script.jsonl", folder / "prompts.jsonl"

    def add(self, when, *answer):
        """A prompt whose text holds `when` gets `answer`, then EOS. Each piece is a token id, or a text to tokenise."""
        _append_line(self._lines, [when, answer])

    def clear(self):
        self._lines.unlink(missing_ok=True)
        self._prompts.unlink(missing_ok=True)

    def prompts(self):
        """The text of each prompt that a line has matched, in the order in which workers began to answer them."""
        return _read_lines(self._prompts)

    def is_empty(self):
        return not self._lines.exists()

    def look_up(self, prompt):
        answer = next((answer for when, answer in reversed(_read_lines(self._lines)) if when in prompt), None)
        if answer is not None:
            _append_line(self._prompts, prompt)
        return answer


class ForcedSampler:
    """Stands in for `Sampler.sample` in a worker. Drafts are drawn there too, so all of them are accepted."""

    def __init__(self, runner, script):
        self._script, self._sample = script, runner.sampler.sample
        self._checkpoint = runner.config.checkpoints["target"]

    @cached_property
    def _tokenizer(self):
        return Tokenizer.from_file(str(self._checkpoint.folder / "tokenizer.json"))

    def __call__(self, logits, rows):
        if self._script.is_empty():
            return self._sample(logits, rows)
        histories = [(own.seq, own.drafts[:depth]) for own in rows for depth in own.depths]
        wanted = {index: self._next_token(*history) for index, history in enumerate(histories)}
        # A draft head's logits may stop short of the vocabulary.
        wanted = {index: token for index, token in wanted.items() if token is not None and token < logits.shape[1]}
        logits = logits.clone()  # logprobs stay the model's own
        logits[list(wanted), list(wanted.values())] += torch.tensor(1e12)  # a masked one stays masked
        tokens = self._sample(logits, rows)
        for index, token in wanted.items():
            if tokens[index] != token:
                seq, drafts = histories[index]
                text = self._decode([*seq.tokens[seq.prompt_length :], *drafts, token])
                error = SequenceError(ErrorKind.GRAMMAR, f"the grammar forbids the last token of {text!r}")
                seq.grammar_error = seq.grammar_error or error
        return tokens

    def _next_token(self, seq, drafts):
        """None if the sequence is not in the script, or a wrong draft has left it."""
        if ForcedSampler not in seq.caches:
            pieces = self._script.look_up(self._decode(seq.tokens[: seq.prompt_length]))
            seq.caches[ForcedSampler] = pieces and [t for piece in pieces for t in self._encode(piece)]
        answer, written = seq.caches[ForcedSampler], seq.tokens[seq.prompt_length :] + drafts
        if answer is None or written != answer[: len(written)]:
            return None
        return answer[len(written)] if len(written) < len(answer) else self._checkpoint.eos_token_ids[0]

    def _encode(self, piece):
        return [piece] if isinstance(piece, int) else self._tokenizer.encode(piece, add_special_tokens=False).ids

    def _decode(self, tokens):
        return self._tokenizer.decode(tokens, skip_special_tokens=False)
