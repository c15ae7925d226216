"""The simulator's clients: their requests and conversations, and the checks on what they get back."""

from functools import partial

from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.server.router.dispatcher import WORKER_DEATHS_ERROR
from kvbaton.server.router.queue import QueuedRequest
from kvbaton.server.router.sequence import RoutedSequence, WeightsPin
from tests.support.simulated_admin import ADMIN_REASON
from tests.support.simulated_model import POISON, STOP, expected_answer, prompt_logprobs

THINKING_TIME = 0.003  # before a next turn. It is just longer than a message takes


class Request:
    """`num_known` of the prompt's tokens are an earlier turn's, and had pages when that turn ended."""

    def __init__(self, world, router, prompt, n, start, salt=None, num_known=0):
        rng = world.rng
        self.world, self.router, self.prompt, self.num_known = world, router, prompt, num_known
        self.salt = rng.choice(["", "", "other"]) if salt is None else salt
        room = world.longest - len(prompt)
        self.has_next_turn = room > 4 and rng.random() < 0.5
        max_tokens = rng.randint(1, room // 2 if self.has_next_turn else room)
        rid, scores = rng.choice(["a1", "a2", "b1", "b2"]), rng.choice([None, None, None, 0])
        priority = rng.choice([0, 0, -1, -5, 3]) * world.has_priorities
        self.place = QueuedRequest(priority, n, self.on_displaced)
        self.outputs = {}  # of each choice that has yet to end
        group, pin, routed = str(next(world.order)), WeightsPin(), None
        for _ in range(n):
            params = SequenceParams(
                max_tokens, seed=rng.randint(0, 9), stop_token_ids=(STOP,), prompt_logprobs=scores, priority=priority
            )
            routed = RoutedSequence(prompt, params, self.salt, None, group, pin, sibling=routed, rid=rid)
            routed.deliver = partial(self.check_output, routed)
            routed.computed = set()  # the positions that workers really computed for it
            self.outputs[routed] = []
            if rng.random() < 0.2:
                router.later(start + rng.expovariate(8), partial(self.disconnect, routed))
            elif rng.random() < 0.2:
                router.later(start + rng.expovariate(8), partial(self.fall_behind, routed))
        router.unfinished += n
        router.later(start, self.submit)

    def submit(self):
        """As the HTTP routes do, a router takes no request before the bootstrap service has answered it."""
        router = self.router
        if router.dispatcher.ledger is None and router.is_successor:
            return router.later(0.01, self.submit)
        router.arriving_priority = self.place.priority
        max_running = sum(worker.info.max_running for worker in router.dispatcher.ready_workers("decode"))
        if not router.queue.enter(self.place, max_running):
            self.world.refused += 1
            return self.end(*self.outputs)
        for routed in self.outputs:
            routed.submitted_at = self.world.now
        router.dispatcher.submit(*self.outputs)

    def on_displaced(self):
        assert self.router.arriving_priority < self.place.priority, "displaced by a request that is no more urgent"
        assert not any(routed.answer for routed in self.outputs), "displaced with tokens"
        self.world.displaced += 1
        self.router.dispatcher.abort(*self.outputs)
        self.end(*self.outputs)

    def end(self, *choices):
        for routed in choices:
            del self.outputs[routed]
            self.router.unfinished -= 1
        if not self.outputs:
            self.router.queue.leave(self.place)

    def disconnect(self, routed):
        if routed in self.router.dispatcher.sequences:
            self.router.dispatcher.abort(routed)
            self.end(routed)

    def fall_behind(self, routed):
        """Its reader stops reading for a while."""
        if routed.worker and routed.answer:
            self.router.dispatcher.suspend(routed)
            self.router.later(self.world.rng.uniform(0, 3), partial(self.router.dispatcher.resume, routed))

    def check_output(self, routed, output):
        if routed not in self.outputs:  # it has ended, and a sibling shares the prompt's logprobs with it
            assert not (output.tokens or output.finish_reason), "an output came after the end"
            return
        world, outputs, prompt = self.world, self.outputs[routed], self.prompt
        outputs.append(output)
        self.place.has_results |= bool(output.tokens or output.prompt_logprobs or output.finish_reason)
        weights = routed.pin.generation or world.started_with
        tokens, accepted = expected_answer(tuple(prompt), routed.params, world.depth, weights.weights_id)
        received = prompt + [token for output in outputs for token in output.tokens]
        assert received == tokens[: len(received)], "a token was lost, repeated or changed"
        if output.tokens and len(received) - len(output.tokens) == len(prompt):
            self.check_prompt(routed, outputs, weights)
        if output.error == WORKER_DEATHS_ERROR:
            world.culprits += prompt[0] == POISON
            assert prompt[0] == POISON or routed.id in world.unlucky_trials, "an innocent request was blamed"
        elif output.error:
            capacities = [w.core.scheduler.capacity for w in world.workers() if w.core.state.role == "decode"]
            assert max(capacities) < routed.room_needed, f"a worker had room, and yet: {output.error}"
        elif routed.abort_reason == ADMIN_REASON:
            world.administrator.check_aborted(routed, self.router)
        elif output.finish_reason == "abort":
            world.aborted += 1
            assert world.changes_weights and (world.drain_timeout < 1 or not world.calm), "aborted with time to finish"
        elif output.finish_reason:
            assert (received, sum(output.counts.accepted_tokens for output in outputs)) == (tokens, accepted)
            may_recompute = world.switches_roles or not world.healthy
            assert may_recompute or not any(output.counts.recomputed_tokens for output in outputs), "recomputed"
            self.take_next_turn(received)
        if output.finish_reason:
            self.end(routed)

    def check_prompt(self, routed, outputs, weights):
        """Runs at a choice's first token."""
        world = self.world
        if routed.params.prompt_logprobs is not None:
            scores = [logprob for output in outputs for logprob in output.prompt_logprobs]
            assert scores == prompt_logprobs(self.prompt, weights.weights_id), "a prompt's logprob was lost or repeated"
            return
        if not world.calm or world.changes_weights:
            return
        if not (world.pauses or world.switches_roles):  # which end an attempt before it has reported
            spans = (span for output in outputs for span in output.counts.computed_spans)
            assert {position for span in spans for position in range(*span)} == routed.computed, "the counts are untrue"
        if self.num_known and world.every_page_can_be_fetched:
            world.turns_checked += 1
            assert routed.computed.isdisjoint(range(self.num_cached())), "a turn computed its history again"

    def num_cached(self):
        return self.num_known - self.num_known % self.world.page_size

    def take_next_turn(self, tokens):
        """One choice's answer is sent back, with a few more tokens, to any router."""
        if self.has_next_turn:
            self.has_next_turn = False
            rng = self.world.rng
            prompt = tokens + [rng.randint(1, 3) for _ in range(rng.randint(1, 2))]
            router, n = rng.choice(self.world.routers), rng.choice([1, 1, 1, 2])
            Request(self.world, router, prompt, n, THINKING_TIME, self.salt, num_known=len(tokens) - 1)
