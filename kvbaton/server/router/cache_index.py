"""Mirrors which pages one worker has cached, from that worker's reports. It does no I/O."""

from bisect import bisect_left
from typing import NamedTuple

from kvbaton.engine.cache.ends import EndIndex, end_length
from kvbaton.engine.cache.keys import chain_start, page_keys
from kvbaton.server.protocol.key_set import KeySet, short_key
from kvbaton.server.protocol.messages import CacheReport


class PromptChain:
    """Hashes a prompt's pages as the workers with those weights do, once for all its choices."""

    def __init__(self, prompt: list[int], salt: str, weights_id: bytes, page_size: int) -> None:
        self.weights_id = weights_id
        self.page_size = page_size
        self._prompt = prompt
        start = chain_start(weights_id, salt)
        keys = self._whole_page_keys(start, prompt)
        self.keys = list(map(short_key, keys))
        self._parents = [start, *keys]

    @property
    def parents(self) -> list[bytes]:
        """Lists the short key before each of the prompt's pages."""
        return [short_key(self._parents[0]), *self.keys]

    def answer_keys(self, answer: list[int]) -> list[bytes]:
        rest = self._prompt[len(self.keys) * self.page_size :]
        return list(map(short_key, self._whole_page_keys(self._parents[-1], rest + answer)))

    def longest_end(self, ends: EndIndex, index: int) -> int:
        """Counts the tokens of the longest of these ends that the prompt has in that page."""
        keys = ends.matches(self._parents[index], self._prompt, index * self.page_size, len(self._prompt) - 1)
        return end_length(keys[-1]) if keys else 0

    def _whole_page_keys(self, parent: bytes, tokens: list[int]) -> list[bytes]:
        num_pages = (len(tokens) - 1) // self.page_size  # no page holds the last token
        return list(page_keys(parent, tokens[: num_pages * self.page_size], self.page_size))


class PrefixKeys(NamedTuple):
    """Has the short keys of a sequence's whole pages."""

    prompt: PromptChain
    answer: list[bytes]
    num_tokens: int  # that its pages would hold, with a partial last one


class CacheIndex:
    """Is only a hint: if it is late or wrong, some pages are computed that need not have been.

    The index never has more keys than the worker has reported. After a gap in the reports it stays
    as it is, until the snapshot comes that the next poll asks for.
    """

    def __init__(self) -> None:
        self.keys = KeySet()
        self.ends = EndIndex()
        self.wants_snapshot = True
        self._serial = 0  # of the last report that was taken

    def take(self, report: CacheReport) -> None:
        if report.follows == 0:
            self.keys = KeySet()
            self.ends = EndIndex()
            self.wants_snapshot = False
        else:
            self.expect(report.follows)
        if self.wants_snapshot:
            return
        self._serial = report.serial
        self.keys.add_snapshot_part(report.buckets)
        self.keys.remove(report.removed)
        self.keys.add(report.stored)
        for key in report.removed_ends:
            self.ends.discard(key)
        for key in report.stored_ends:
            self.ends.add(key)

    def expect(self, serial: int) -> None:
        """Notes a gap, unless that is the last report that was taken."""
        if serial != self._serial:
            self.wants_snapshot = True

    def num_tokens_of(self, keys: PrefixKeys) -> int:
        """Counts the sequence's first tokens that the worker has, in whole pages and then in an end."""
        prompt = keys.prompt
        num_pages = self.num_pages_of(keys)
        may_have_end = self.ends and num_pages <= len(prompt.keys)
        return num_pages * prompt.page_size + (prompt.longest_end(self.ends, num_pages) if may_have_end else 0)

    def num_pages_of(self, keys: PrefixKeys) -> int:
        """Counts the sequence's first pages that the worker has."""
        num_pages = self._num_first(keys.prompt.keys)
        if num_pages == len(keys.prompt.keys):
            num_pages += self._num_first(keys.answer)
        return num_pages

    def _num_first(self, keys: list[bytes]) -> int:
        """A prefix is evicted after its continuations, so bisection finds the first gap."""
        if not keys or keys[0] not in self.keys:  # as on most workers, which then cost one look-up
            return 0
        return bisect_left(keys, True, key=self._lacks)

    def _lacks(self, key: bytes) -> bool:
        return key not in self.keys
