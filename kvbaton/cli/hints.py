"""Guesses at a misspelt flag. A wrong guess would misconfigure a server, so a mere lookalike gets none."""

from collections.abc import Iterable

_MIN_WORD_CHARS = 4  # shorter words that differ by a letter are other words: tp and cp, min and max


def _one_slip_apart(typed: str, word: str) -> bool:
    """A letter added, dropped or changed, or two swapped."""
    same = next((at for at, char in enumerate(typed) if char != word[at : at + 1]), len(typed))
    a, b = typed[same:], word[same:]
    return a[1:] == b or a == b[1:] or a[1:] == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])


def _is_misspelling(typed: str, name: str) -> bool:
    if typed.replace("_", "") == name.replace("_", ""):
        return True
    typed_words, words = typed.split("_"), name.split("_")
    if len(typed_words) != len(words):
        return False
    differing = [pair for pair in zip(typed_words, words, strict=True) if pair[0] != pair[1]]
    return len(differing) == 1 and len(differing[0][1]) >= _MIN_WORD_CHARS and _one_slip_apart(*differing[0])


def hint(typed: str, names: Iterable[str], prefix: str = "--") -> str:
    """`typed` and `names` are spelled as fields are. It is empty unless exactly one name fits."""
    fitting = {name for name in names if _is_misspelling(typed, name)}
    return f"; did you mean {prefix}{fitting.pop().replace('_', '-')}?" if len(fitting) == 1 else ""
