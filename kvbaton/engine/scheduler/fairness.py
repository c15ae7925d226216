"""Decides who goes first when sequences compete for a step's tokens, or for the pool."""

from collections import Counter
from collections.abc import Callable, Iterator

from kvbaton.engine.scheduler.sequence import Sequence, Standing
from kvbaton.rounding import cdiv

_OLDEST_SHARE = 4  # the oldest prompt gets at least a quarter of every chunk
_REQUEST_SHARE = 4  # a request's choices keep their place in the order for a quarter of `max_running`
_SCORED_TOKEN_COST = 3  # in plain tokens. Its logprob takes the output head and a softmax as well
_FEW_ALTERNATIVES = 20  # this many logprobs for each token fit in any step
_MAX_STEP_LOGPROBS = 1 << 18  # of the sequences that ask for more. They take about 40 MB as objects


class ChoiceGroups:
    """Knows each request's choices, and puts those beyond its share of the worker last in the order.

    A request is *large* once it has had more choices than its share. Four large requests would
    together fill the worker for as long as any of their choices was left. So the first three have a
    whole share, and later ones have one choice each until it is their turn.
    """

    def __init__(
        self,
        max_running: int,
        set_standing: Callable[[Sequence, Standing], None],
    ) -> None:
        self._share = max(1, max_running // _REQUEST_SHARE)
        self._set_standing = set_standing
        self.members: dict[str, list[Sequence]] = {}  # each request's choices, in order of arrival
        self._large: list[str] = []  # in order of arrival

    def join(self, seq: Sequence) -> None:
        members = self.members.setdefault(seq.group, [])
        members.append(seq)
        if len(members) > self._share:
            self._set_standing(seq, Standing.SURPLUS)
            if seq.group not in self._large:
                self._large.append(seq.group)
        if seq.group in self._large:
            self._update_standings(seq.group)

    def leave(self, seq: Sequence) -> None:
        members = self.members.get(seq.group, [])
        if seq not in members:
            return
        members.remove(seq)
        if not members:
            del self.members[seq.group]
        if seq.group not in self._large:
            return
        if members:
            self._update_standings(seq.group)
            return
        self._large.remove(seq.group)
        for group in self._large[: _REQUEST_SHARE - 1]:
            self._update_standings(group)

    def another_wants_next_page(self, seq: Sequence) -> bool:
        """Returns whether another choice of the request still lacks this partial last page."""
        index = seq.next_page_index
        for other in self.members.get(seq.group, ()):
            if other.num_missing:
                key = other.shareable_key(index)
                if key is not None and key == seq.shareable_key(index):
                    return True
        return False

    def _update_standings(self, group: str) -> None:
        has_whole_share = group in self._large[: _REQUEST_SHARE - 1]
        for index, seq in enumerate(self.members[group][: self._share]):
            keeps_its_place = has_whole_share or index == 0
            self._set_standing(seq, Standing.NORMAL if keeps_its_place else Standing.SURPLUS)


def share_chunk(candidates: list[Sequence], chunk_size: int) -> dict[Sequence, int]:
    """Returns how many prompt tokens each sequence runs next. `candidates` come in the scheduler's order.

    Only the most urgent prompts get any. Among those, the prompt with the least left goes first, so
    a short one waits only for the running step. The oldest keeps a share of its own, so a long one
    still finishes. A page that several sequences lack is computed by one of them, and the others
    then find it in the cache.
    """
    prefilling = [seq for seq in candidates if seq.num_missing]
    keys_taken = {seq.shareable_key(seq.next_page_index) for seq in prefilling if seq.num_in_flight}
    prefilling = _most_urgent(prefilling, candidates)
    if not prefilling:
        return {}
    oldest = prefilling[0]
    guaranteed = chunk_size // _OLDEST_SHARE
    oldest_tokens = max(1, _tokens_within(oldest, guaranteed))
    reserved = _cost(oldest, oldest_tokens)
    budget = chunk_size - reserved
    shares: dict[Sequence, int] = {}
    for seq in sorted(prefilling, key=lambda seq: seq.num_unscheduled):
        if seq is oldest:
            budget += reserved
        # Scoring does not fill up a step that a shorter prompt is waiting for.
        yields_to_shorter = bool(shares) and seq.needs_prompt_logprobs
        num_tokens = _tokens_within(seq, min(budget, guaranteed) if yields_to_shorter else budget)
        if seq is oldest:
            num_tokens = max(1, num_tokens)  # one scored token may cost more than a tiny chunk
        if not num_tokens:
            continue
        key = seq.shareable_key(seq.next_page_index)
        if key and key in keys_taken and not seq.num_in_flight:
            continue
        keys_taken.add(key)
        shares[seq] = num_tokens
        budget -= _cost(seq, num_tokens)
    return shares


def _most_urgent(prefilling: list[Sequence], candidates: list[Sequence]) -> list[Sequence]:
    """Returns the sequences that may share the next chunk.

    Less urgent prompts do not even get what is left of the chunk, nor the step that makes a more
    urgent sequence's first token, because they would make that step as slow as a whole chunk.
    """
    unscheduled = [seq for seq in prefilling if seq.num_unscheduled]
    if not unscheduled:
        return []
    priority = min(seq.priority for seq in candidates if _is_starting(seq))
    return [seq for seq in unscheduled if seq.priority == priority]


def _is_starting(seq: Sequence) -> bool:
    """Says whether the sequence needs another step for its prompt, or for its first token."""
    if seq.params is None:
        return seq.num_unscheduled > 0
    has_no_token_yet = len(seq.tokens) == seq.prompt_length and not seq.num_in_flight
    return seq.num_missing > 0 or has_no_token_yet


def _num_plain_tokens(seq: Sequence) -> int:
    """Counts the sequence's next unscheduled tokens, up to the first that gets a logprob."""
    if not seq.needs_prompt_logprobs:
        return seq.num_unscheduled
    return max(0, seq.num_scored - seq.num_computed - seq.num_in_flight)


def _cost(seq: Sequence, num_tokens: int) -> int:
    num_plain = min(num_tokens, _num_plain_tokens(seq))
    return num_plain + _SCORED_TOKEN_COST * (num_tokens - num_plain)


def _tokens_within(seq: Sequence, budget: int) -> int:
    if budget <= 0:
        return 0
    num_plain = min(budget, _num_plain_tokens(seq))
    num_scored = (budget - num_plain) // _SCORED_TOKEN_COST
    return min(seq.num_unscheduled, num_plain + num_scored)


def wants_many_logprobs(seq: Sequence) -> bool:
    return seq.params is not None and (seq.params.logprobs or 0) > _FEW_ALTERNATIVES


def limit_logprobs(
    candidates: list[Sequence],
    shares: dict[Sequence, int],
    decode_batch: set[Sequence],
    depth: int,
) -> None:
    """Takes work out of `shares` and `decode_batch`, until the step's logprobs fit in a message.

    With `--max-logprobs -1` each token has a whole vocabulary of them. The first sequence that asks
    for many always advances.
    """
    num_left = _MAX_STEP_LOGPROBS
    for seq in candidates:
        params = seq.params
        if params is None:
            continue
        if seq in decode_batch and wants_many_logprobs(seq):
            if num_left <= 0:
                decode_batch.remove(seq)
            num_left -= (1 + depth) * (params.logprobs or 0)
        elif seq in shares and params.prompt_logprobs and params.prompt_logprobs > _FEW_ALTERNATIVES:
            num_plain = min(shares[seq], _num_plain_tokens(seq))
            num_allowed = cdiv(max(0, num_left), params.prompt_logprobs)
            num_scored = min(shares[seq] - num_plain, num_allowed)
            num_left -= num_scored * params.prompt_logprobs
            shares[seq] = num_plain + num_scored
            if not shares[seq]:
                del shares[seq]


def should_wait_for_prefix(seq: Sequence, filling: list[Sequence], chunk_size: int) -> bool:
    """Returns whether one of `filling` is being sent a page that `seq` needs too.

    Waiting then saves a second transfer. But `seq` does not wait for a less urgent or much longer
    prompt, which the prefill worker would serve later than its own.
    """
    for other in filling:
        if other.priority > seq.priority:
            continue
        index = other.next_page_index
        key = other.shareable_key(index)
        if key and key == seq.shareable_key(index):
            own_missing = seq.num_cacheable - other.num_computed
            if other.num_missing <= 2 * own_missing + chunk_size:
                return True
    return False


def pages_freed(victims: list[Sequence], ref_counts: list[int], keep: set[int]) -> Iterator[int]:
    """Yields how many pages retracting the first victim would free, then the first two, and so on."""
    num_released: Counter[int] = Counter()
    total = 0
    for seq in victims:
        num_shareable = seq.num_pages_for(seq.num_computed)
        for page in seq.pages[:num_shareable]:
            num_released[page] += 1
            if num_released[page] == ref_counts[page] and page not in keep:
                total += 1
        total += len(seq.pages) - num_shareable
        yield total
