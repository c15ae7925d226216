"""Some 80,000 tokens of English that every installation has: Python's language reference."""

from functools import cache
from pydoc_data.topics import topics


@cache
def sample_text() -> str:
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))
