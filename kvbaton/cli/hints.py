"""Guesses at a misspelt flag. A wrong guess would misconfigure a server, so a mere lookalike gets none."""

from collections.abc import Iterable

_MIN_WORD_CHARS = 4  # shorter words that differ by a letter are other words: tp and cp, min and max


def _one_slip_apart(typed: str, word: str) -> bool:
    """Says whether `typed` is `word` with one letter added, dropped or changed, or with two letters swapped."""
    while typed and word and typed[0] == word[0]:
        typed = typed[1:]
        word = word[1:]
    is_added = typed[1:] == word
    is_dropped = typed == word[1:]
    is_changed = typed[1:] == word[1:]
    is_swapped = typed[:2] == word[:2][::-1] and typed[2:] == word[2:]
    return is_added or is_dropped or is_changed or is_swapped


def _is_misspelling(typed: str, name: str) -> bool:
    if typed.replace("_", "") == name.replace("_", ""):
        return True
    typed_words = typed.split("_")
    words = name.split("_")
    if len(typed_words) != len(words):
        return False
    differing = [pair for pair in zip(typed_words, words, strict=True) if pair[0] != pair[1]]
    if len(differing) != 1:
        return False
    typed_word, word = differing[0]
    return len(word) >= _MIN_WORD_CHARS and _one_slip_apart(typed_word, word)


def hint(typed: str, names: Iterable[str], prefix: str = "--") -> str:
    """Returns a suggestion to end a message with, or nothing unless exactly one name fits.

    `typed` and `names` are spelled as fields are.
    """
    fitting = {name for name in names if _is_misspelling(typed, name)}
    if len(fitting) != 1:
        return ""
    return f"; did you mean {prefix}{fitting.pop().replace('_', '-')}?"
