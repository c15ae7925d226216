"""Says why a conversation's next turn could not use all of the previous answer's pages."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kvbaton.server.router.answer_log import Departure
from kvbaton.server.router.sequence import RoutedSequence
from kvbaton.text.tokenizer import ModelTokenizer

# Each names a field of `stats`, and with `_total` a counter.
MISS_CAUSES = ("dropped_reasoning_tokens", "retokenized_tokens", "edited_tokens")
_WINDOW_TOKENS = 64  # of the new prompt are read, from where it departs
_SAMPLE_BYTES = 24  # of the old answer must be found there


def count_misses(sequences: Iterable[RoutedSequence], tokenizer: ModelTokenizer) -> Counter[str]:
    """Counts, by cause, the tokens in earlier answers' pages that the prompts could not use.

    A prompt that shows no trace of the earlier answer is not taken to follow it, and counts nothing.
    """
    misses: Counter[str] = Counter()
    prompts = {seq.shared: seq.prompt for seq in sequences}
    for shared, prompt in prompts.items():
        departure = shared.departure
        if departure and (cause := _cause(departure, prompt, tokenizer)):
            misses[cause] += departure.num_missed
    return misses


def _cause(departure: Departure, prompt: list[int], tokenizer: ModelTokenizer) -> str | None:
    def text_of(tokens: Sequence[int]) -> bytes:
        return b"".join(map(tokenizer.token_bytes, tokens))

    cached = departure.written[:-1]  # no page holds the last token, which is often a stop token
    sent = text_of(prompt[departure.position : departure.position + _WINDOW_TOKENS])
    same_text = text_of(cached[departure.num_shared :][:_WINDOW_TOKENS])[:_SAMPLE_BYTES]
    if same_text and sent.startswith(same_text):
        return "retokenized_tokens"
    missed = text_of(cached[max(departure.num_shared, departure.answer_start) :])
    reasoning, has_reasoning, content = missed.partition(tokenizer.answer_tags.think_close.encode())
    if has_reasoning and _begins_within(content, sent) and not _begins_within(reasoning, sent):
        return "dropped_reasoning_tokens"
    has_part_of_answer = departure.num_shared > departure.answer_start or _begins_within(missed, sent)
    return "edited_tokens" if has_part_of_answer else None


def _begins_within(text: bytes, sent: bytes) -> bool:
    """Templates trim a message, and put their own markup before it."""
    sample = text.strip()[:_SAMPLE_BYTES]
    return bool(sample) and sample in sent
