"""The simulator's cluster with large pages, which take several writes, and whose ends are kept.

`python -m tests.support.simulated_ends FIRST LAST` runs those seeds.
"""

from kvbaton.engine.scheduler.step import GENERATION_PROMPT_TOKENS
from tests.support.simulated_requests import THINKING_TIME, Request
from tests.support.simulator import World, main

MOST_EXTRA_TOKENS = 16  # that a turn computes of those that it shares with the turn before


class Turn(Request):
    has_own_cue = True  # the tokens that a template may change are all new in this turn

    def num_cached(self):
        world = self.world
        if world.ends_dropped or any(worker.core.scheduler.ends.num_skipped for worker in world.workers()):
            return super().num_cached()
        world.ends_checked += 1
        return max(super().num_cached(), self.num_known - MOST_EXTRA_TOKENS)

    def take_next_turn(self, tokens):
        """Goes on from the answer, or as a template that drops reasoning, from before the cue for the answer.

        It may add nothing, as when an answer that was cut short is continued.
        """
        if not self.has_next_turn:
            return
        self.has_next_turn = False
        world, rng = self.world, self.world.rng
        shared, prompt = tokens, tokens + world.new_tokens(rng.choice([0, 0, 2, 12, 12]))
        if self.has_own_cue and rng.random() < 0.4:
            shared = self.prompt[: -rng.randint(1, GENERATION_PROMPT_TOKENS)]
            prompt = shared + world.new_tokens(12)
        if len(prompt) < world.longest:
            router, n = rng.choice(world.routers), rng.choice([1, 1, 1, 2])
            num_known = len(shared) - (shared is tokens)
            turn = Turn(world, router, prompt, n, THINKING_TIME, self.salt, num_known)
            turn.has_own_cue = len(prompt) - len(shared) > GENERATION_PROMPT_TOKENS


class EndsWorld(World):
    page_sizes, page_bytes, longest, keeps_ends = (24, 40), (1, 40 << 20), 90, True
    request_class = Turn
    ends_checked = 0

    def new_tokens(self, count):
        return [self.rng.randint(1, 98) for _ in range(count)]

    def request(self, prompt, spread, n, router=None, earliest=0.6):
        """Prompts are three times as long, so that they still share stems, and end in tokens of their own."""
        longer = [token for token in prompt for _ in range(3)] + self.new_tokens(self.rng.randint(9, 14))
        super().request(longer, spread, n, router, earliest)


if __name__ == "__main__":
    main(EndsWorld)
