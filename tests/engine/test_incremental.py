"""What a step keeps from the one before is only a cache: it gives the bits of a rebuild, and reads only what is new."""

import random
from dataclasses import replace

import msgspec
import pytest
import torch

from kvbaton.engine.runner.device import InputBuffer
from kvbaton.engine.runner.page_tables import PageTables
from kvbaton.engine.runner.step_deltas import SequenceDelta, StepDecoder, StepEncoder
from kvbaton.engine.runner.summaries import SummaryCache
from kvbaton.engine.sampling.penalties import TokenHistory
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import ScheduledSequence
from kvbaton.engine.speculative.drafters import NgramDrafter
from tests.support import tiny

CPU = torch.device("cpu")
VOCABULARY = 70
PENALTIES = SequenceParams(repetition_penalty=1.3, frequency_penalty=0.7, presence_penalty=-0.1)


def random_steps(params=PENALTIES, count=300):
    """Sequences grow, skip steps, change places, have pages replaced, and leave their ids to others."""
    rng, sequences = random.Random(0), {}

    def numbers(most):
        return rng.choices(range(VOCABULARY), k=rng.randint(1, most))

    for _ in range(count):
        ids = rng.sample(["", "a", "b", "c"], rng.randint(1, 3))
        for id in ids:
            if id not in sequences or rng.random() < 0.1:
                tokens = numbers(30)
                sequences[id] = ScheduledSequence(id, tokens, numbers(4), 0, 0, True, 3, len(tokens), params)
                continue
            seq = sequences[id]
            seq.tokens.extend(numbers(4)[1:])
            seq.pages.extend(numbers(2)[1:])
            match rng.randrange(12):
                case 0:  # prefix reuse
                    seq.pages[rng.randrange(len(seq.pages))] += 1
                case 1:  # retraction
                    sequences[id] = seq._replace(pages=numbers(9))
                case 2:
                    del seq.pages[1:]
                case 3:  # a benchmark may run one list of tokens in several ways
                    sequences[id] = seq._replace(prompt_length=1)
                case 4:
                    sequences[id] = seq._replace(params=replace(params, repetition_penalty=rng.choice([1, 0.6])))
        yield [sequences[id] for id in ids]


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
    histories, rng = SummaryCache(lambda seq: TokenHistory(seq, VOCABULARY, CPU)), random.Random(1)
    for step in random_steps(params):
        histories.keep_only(step)
        for seq in step * 2:
            drafts = rng.choices(range(VOCABULARY), k=rng.randrange(4))
            answer = seq.tokens[seq.prompt_length :] + drafts
            logits = torch.randn(rng.choice([VOCABULARY, 41]))  # a draft head may be shorter
            expected = logits.clone()
            penalize_from_scratch(expected, seq.params, seq.tokens[: seq.prompt_length], answer)
            histories.get(seq).penalize(logits, torch.tensor(drafts, dtype=torch.int64))
            assert logits.numpy().tobytes() == expected.numpy().tobytes()
            assert histories.get(seq).answer(drafts) == answer


def test_page_tables_equal_the_lists():
    tables = PageTables(3, 100, CPU)
    for step in random_steps():
        lines = tables.place([seq.pages for seq in step])
        for line, seq in zip(lines, step, strict=True):
            assert tables.tensor[line, : len(seq.pages)].tolist() == seq.pages


def test_ngram_drafts_are_those_of_a_new_drafter():
    drafter = NgramDrafter()
    for step in random_steps():
        drafter.keep_only(step)
        assert drafter.draft(step) == NgramDrafter().draft(step)


def over_the_wire(deltas):
    return msgspec.convert(msgspec.msgpack.decode(msgspec.msgpack.encode(deltas)), list[SequenceDelta])


@pytest.mark.parametrize("num_stages", [1, 3])
def test_a_follower_gets_the_leaders_steps(num_stages):
    encoder, decoder = StepEncoder(num_stages), StepDecoder(num_stages)
    for step in random_steps():
        assert decoder.decode(over_the_wire(encoder.encode(step))) == step


@pytest.mark.parametrize("num_stages", [1, 3])
def test_a_follower_is_sent_only_what_is_new_and_keeps_its_lists(num_stages):
    encoder, decoder = StepEncoder(num_stages), StepDecoder(num_stages)
    seq = ScheduledSequence("a", [1] * 1000, list(range(125)), start=999, stop=1000)
    (first,) = decoder.decode(over_the_wire(encoder.encode([seq])))
    for _ in range(num_stages - 1):
        decoder.decode(encoder.encode([]))
    seq.tokens.append(2)
    seq.pages.append(7)
    (delta,) = encoder.encode([seq])
    (second,) = decoder.decode(over_the_wire([delta]))
    assert (delta.seq.tokens, delta.seq.pages) == ([2], [7])
    assert second.tokens is first.tokens and second.pages is first.pages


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


def test_a_sequence_that_leaves_is_forgotten():
    made = []
    summaries = SummaryCache(lambda seq: made.append(seq.id) or [])
    a, b = (ScheduledSequence(id, [1, 2], [], start=1, stop=2) for id in "ab")
    for step in [a, b], [b], [a, b]:
        summaries.keep_only(step)
        assert [summaries.get(seq) for seq in step] == [[1, 2]] * len(step)
    assert made == ["a", "b", "a"]
