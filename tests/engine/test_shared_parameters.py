"""The choices of a request pay for its long lists of tokens once between them."""

from dataclasses import replace

from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.support import tiny


class CountsReads(tuple):
    num_reads = 0

    def __iter__(self):
        self.num_reads += 1
        return super().__iter__()


def test_biases_and_allowed_tokens_are_read_once_for_all_choices_and_steps(checkpoints):
    allowed, bias = CountsReads(range(100, 120)), CountsReads([(119, 100.0), (101, 100.0), (5, 100.0)])
    params = SequenceParams(max_tokens=10, temperature=5, allowed_token_ids=allowed, logit_bias=bias)
    requests = [(tiny.prompt(4), replace(params, seed=seed)) for seed in range(8)]
    answers = tiny.engine(checkpoints["deepseek"]).generate(requests)
    assert {token for answer in answers for token in answer.tokens} == {101, 119}
    assert (allowed.num_reads, bias.num_reads) == (1, 1)
