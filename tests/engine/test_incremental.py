"""What a step keeps from the one before is only a cache: it gives the bits of a rebuild, and reads only what is new."""

import random
from dataclasses import replace

import msgspec
import pytest
import torch

from kvbaton.engine.runner.device import InputBuffer
from kvbaton.engine.runner.page_tables import PageTables
from kvbaton.engine.runner.sequences import RunnerSequence, RunnerSequences, SequenceStep
from kvbaton.engine.sampling.penalties import TokenHistory
from kvbaton.engine.scheduler.sequence import Sequence, SequenceParams
from kvbaton.engine.scheduler.slots import SequenceSlots
from kvbaton.engine.scheduler.step import ListEdit, StepPlan
from kvbaton.engine.speculative.ngram import NgramDrafter
from tests.support import tiny

CPU = torch.device("cpu")
VOCABULARY = 70
PENALTIES = SequenceParams(repetition_penalty=1.3, frequency_penalty=0.7, presence_penalty=-0.1)


class BothEnds:
    """The scheduler's end of the delta, and a follower's, with the wire between them."""

    def __init__(self):
        self.slots, self.follower, self.plan = SequenceSlots(4), RunnerSequences(), None

    def admit(self, tokens, pages, params=PENALTIES):
        seq = Sequence("", tokens, len(tokens), replace(params, max_tokens=9999), 8, b"", b"", pages=pages)
        self.slots.assign(seq)
        return seq

    def step(self, sequences):
        plan = self.slots.write_plan({seq: self.slots.schedule(seq, None, 3, None) for seq in sequences})
        self.plan = msgspec.msgpack.decode(msgspec.msgpack.encode(plan), type=StepPlan)
        return self.follower.begin_step(self.plan)


def random_steps(params=PENALTIES, count=300):
    """Sequences grow, skip steps, change places, have pages replaced, and leave their slots to others."""
    rng, ends, sequences = random.Random(0), BothEnds(), {}

    def numbers(most):
        return rng.choices(range(VOCABULARY), k=rng.randint(1, most))

    for _ in range(count):
        names = rng.sample("abcd", rng.randint(0, 3))
        for name in names:
            if name not in sequences or rng.random() < 0.15:
                ends.slots.release(sequences.get(name))
                sequences[name] = ends.admit(numbers(30), numbers(4), params)
                continue
            seq = sequences[name]
            seq.tokens.extend(numbers(4)[1:])
            seq.pages.extend(numbers(2)[1:])
            if rng.random() < 0.2:  # prefix reuse
                index = rng.randrange(len(seq.pages))
                seq.pages[index] += 1
                ends.slots.on_pages_replaced(seq, index)
        parts = ends.step([sequences[name] for name in names])
        for name, part in zip(names, parts, strict=True):
            assert (part.seq.tokens, part.seq.pages) == (sequences[name].tokens, sequences[name].pages)
        yield parts


def penalize_from_scratch(logits, params, prompt, answer):
    def count(tokens):
        return torch.tensor(tokens, dtype=torch.int64).bincount(minlength=len(logits))[: len(logits)]

    seen, penalty = count(prompt + answer).nonzero()[:, 0], params.repetition_penalty
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    counts = count(answer)
    logits -= counts * params.frequency_penalty + (counts > 0) * params.presence_penalty


@pytest.mark.parametrize(
    "params", [PENALTIES, *(SequenceParams(repetition_penalty=penalty) for penalty in (0.7, 1e-300, 1e300))]
)
def test_penalties_have_the_bits_of_a_count_from_scratch(params):
    rng = random.Random(1)
    for parts in random_steps(params):
        for seq in [part.seq for part in parts] * 2:
            history = seq.caches.setdefault(TokenHistory, TokenHistory(params, seq.prompt_length, VOCABULARY, CPU))
            history.extend(seq.tokens[history.num_tokens :])
            drafts = rng.choices(range(VOCABULARY), k=rng.randrange(4))
            answer = seq.tokens[seq.prompt_length :] + drafts
            logits = torch.randn(rng.choice([VOCABULARY, 41]))  # a draft head may be shorter
            expected = logits.clone()
            penalize_from_scratch(expected, params, seq.tokens[: seq.prompt_length], answer)
            history.penalize(logits, torch.tensor(drafts, dtype=torch.int64))
            assert logits.numpy().tobytes() == expected.numpy().tobytes()
            assert history.answer(drafts) == answer


def test_page_tables_equal_the_lists_though_an_older_step_has_the_same_slot():
    tables, older = PageTables(4, 100, CPU), []
    for parts in random_steps():
        for batch in parts, older:  # the last stage drafts for one step, and then verifies an older one
            for part in batch:
                tables.update(part.seq)
            for part in batch:
                assert tables.tensor[part.seq.slot, : len(part.seq.pages)].tolist() == part.seq.pages
        older = parts


def test_ngram_drafts_are_those_of_a_new_sequence():
    drafter = NgramDrafter(tools=None)
    for parts in random_steps():
        anew = [SequenceStep(RunnerSequence(0, 0, tokens=part.seq.tokens), 0, 0, num_drafts=3) for part in parts]
        assert drafter.draft(parts) == drafter.draft(anew)


def test_a_plan_carries_only_what_is_new():
    ends = BothEnds()
    seq = ends.admit([1] * 1000, list(range(125)))
    ends.step([seq])
    ends.step([])
    seq.tokens.append(2)
    seq.pages.append(7)
    ends.step([seq])
    changes = {"token_edits": [ListEdit(0, 1000, [2])], "page_edits": [ListEdit(0, 125, [7])]}
    assert ends.plan == StepPlan(ends.plan.sequences, **changes)


def test_a_runner_that_has_missed_a_plan_says_so():
    ends = BothEnds()
    seq = ends.admit([1], [0])
    ends.step([seq])
    seq.tokens.append(2)
    ends.slots.write_plan({seq: None})
    seq.tokens.append(3)
    with pytest.raises(AssertionError, match="a plan was missed"):
        ends.step([seq])


def test_an_engine_reads_each_token_and_writes_each_page_once(checkpoints, monkeypatch):
    """Prompt chunks, drafts and sequences that finish all move the others about in the batch."""
    tokens_read, pages_written = [], []
    extend, write = TokenHistory.extend, InputBuffer.write
    monkeypatch.setattr(TokenHistory, "extend", lambda self, new: (tokens_read.extend(new), extend(self, new)))
    monkeypatch.setattr(InputBuffer, "write", lambda self, *args: (pages_written.extend(args[2]), write(self, *args)))
    requests = [(tiny.prompt(length), replace(PENALTIES, max_tokens=length)) for length in (20, 50, 30)]
    tiny.engine(checkpoints["deepseek"], chunked_prefill_size=16).generate(requests)
    assert 200 - 3 * 4 <= len(tokens_read) < 200  # what a sequence's last step yields is never read
    assert len(pages_written) == 5 + 13 + 8


def test_a_sequence_that_leaves_is_forgotten_even_after_an_empty_plan():
    ends = BothEnds()
    leaves, stays = ends.admit([1], [0]), ends.admit([2], [1])
    ends.step([leaves, stays])
    ends.slots.release(leaves)
    assert ends.slots.write_plan({}) == StepPlan()
    ends.step([stays])
    assert [seq.tokens for seq in ends.follower.by_slot.values()] == [[2]]
