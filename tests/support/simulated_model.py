"""The simulator's model, whose states are hashes, and what it keeps in a page, which is a dict."""

import itertools
from functools import lru_cache

from kvbaton.engine.cache.layout import PageField
from kvbaton.engine.runner import ends
from kvbaton.engine.scheduler.sequence import LogprobEntry
from kvbaton.engine.scheduler.step import StepResult
from kvbaton.server.protocol.generations import WeightGeneration

FIELDS = ("latent", "index", "mtp_index", "draft")
STOP = 0
POISON = 99  # a prompt that starts with this kills its worker
# Where ends are kept, a page also has a recurrent state that lags, and a ring of inputs that covers the lag.
LAG = 8
FILTER_HISTORY = 3
RING = PageField("input", "float32", LAG + FILTER_HISTORY, width=1, is_ring=True)


def generation(weights, version=""):
    """Weights are a number."""
    return WeightGeneration(version, {"protocol": "", "weights": str(weights)}, b"%d" % weights, origin=version)


def states(tokens, weights_id):
    """What each position's state must be: a pure function of the weights and the tokens up to it."""
    return list(itertools.accumulate(tokens, lambda state, token: hash((state, token)), initial=int(weights_id)))[1:]


def decode_step(tokens, depth, params, weights_id):
    """A model that accepts about two drafts in three."""
    state, drafts, sampled, agreeing = states(tokens, weights_id)[-1], [], [], True
    for n in range(depth + 1):
        token = hash((state, params.seed)) % 23
        guess = token if hash((state, 1)) % 3 else token + 1
        drafts += [guess] * (n < depth)
        sampled += [token] * agreeing
        agreeing &= guess == token and token != STOP
        state = hash((state, guess))
    return StepResult(drafts, sampled)


def prompt_logprobs(tokens, weights_id):
    """Those of each token but the first, which follow from the state before it."""
    return [LogprobEntry(state, []) for state in states(tokens, weights_id)[:-1]]


@lru_cache(64)
def expected_answer(prompt, params, depth, weights_id):
    tokens, accepted = list(prompt), 0
    while (left := len(prompt) + params.max_tokens - len(tokens)) and (
        len(tokens) == len(prompt) or tokens[-1] != STOP
    ):
        result = decode_step(tokens, min(depth, left - 1) * (len(tokens) > 1), params, weights_id)
        tokens += result.tokens
        accepted += result.num_accepted
    return tokens, accepted


class Pages(list):
    """A worker's pool, and the passes that read and write it. It stands in for the draft state too."""

    def __init__(self, worker, count):
        super().__init__({"poison": page} for page in range(count))
        self.worker, self.world, self.page_size = worker, worker.world, worker.world.page_size

    def run(self, parts):
        for part in parts:
            part.result = self.compute(part)
            part.append_result()
        if self.world.keeps_ends:
            ends.copy_prompt_ends(self, parts, draft_state=self)
            ends.take_back_answers(parts, draft_state=self, page_size=self.page_size)

    def copy(self, source, target):
        self[target] = dict(self[source])

    def set_carry(self, part, page, end):
        self[page]["carry"] = states(part.seq.tokens, part.seq.weights_id)[end - 1]

    def take_back(self, part, end):
        self.set_carry(part, part.seq.pages[(end - 1) // self.page_size], end)

    def trim(self, page, num_tokens):
        for old_content in "poison", "torn", "flipped":  # which stand for any bytes of the page
            self[page].pop(old_content, None)
        for field in RING, *(PageField(name, "float32", self.page_size, width=1) for name in FIELDS):
            for slot in itertools.chain(*field.dead_slots(num_tokens, self.page_size)):
                self[page].pop((field.name, slot), None)

    def compute(self, part):
        seq, size = part.seq, self.page_size
        if part.copy_from is not None:
            self.copy(part.copy_from, seq.pages[part.start // size])
            self.world.page_copies += 1
        self.check_reads(part, states(seq.tokens, seq.weights_id))
        result = decode_step(seq.tokens, part.num_drafts, seq.params, seq.weights_id) if part.samples else StepResult()
        if part.score_from is not None:
            scores = prompt_logprobs(seq.tokens, seq.weights_id)
            result.prompt_logprobs = scores[max(part.start, part.score_from) : part.stop]
        written = states(seq.tokens[: part.stop] + result.drafts, seq.weights_id)
        committed = part.stop + max(len(result.tokens) - 1, 0)
        fields = self.world.fields_written(self.worker)
        for position in range(part.start, len(written)):
            page, offset = self[seq.pages[position // size]], position % size
            page.update({(field, offset): written[position] for field in fields})
            if position < committed:
                page["carry"] = written[position]
            if self.world.keeps_ends:
                page[RING.name, offset % RING.slots] = written[position]
                page_start = position - offset
                folded = max(page_start, min(max(part.start, len(written) - LAG), page_start + size - LAG))
                page["state"] = folded, written[folded - 1] if folded else None
        return result

    def check_reads(self, part, known):
        pages, size, wrong = part.seq.pages, self.page_size, f"{self.worker.id}: read a wrong"
        for position in range(part.start):
            page = self[pages[position // size]]
            for field in FIELDS:
                assert page.get((field, position % size)) == known[position], f"{wrong} {field}"
        if not part.start:
            return
        last_page = self[pages[(part.start - 1) // size]]
        assert last_page.get("carry") == known[part.start - 1], f"{wrong} carry"
        if self.world.keeps_ends:
            folded, state = last_page["state"]
            assert folded < part.start and state == (known[folded - 1] if folded else None), f"{wrong} state"
            for position in range(max(0, folded - FILTER_HISTORY), part.start):
                slot = RING.name, position % size % RING.slots
                assert self[pages[position // size]].get(slot) == known[position], f"{wrong} input"
