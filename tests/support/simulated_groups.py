"""The simulator's cluster, with workers of several data-parallel groups among the others.

`python -m tests.support.simulated_groups FIRST LAST` runs those seeds.
"""

from dataclasses import replace
from functools import partial

import msgspec

from kvbaton.server.protocol.messages import Peer
from kvbaton.server.worker.core import WorkerCore
from tests.support.simulated_processes import NEVER
from tests.support.simulated_worker import Worker
from tests.support.simulator import World, main


class Group(Worker):
    """The groups of a worker share their weights, end no step until all have begun it, and freeze and die together."""

    def join(self, siblings):
        first, number = siblings[0], siblings.index(self)
        others = siblings[:1] if number else siblings[1:]
        state = replace(self.core.state, group=number, other_groups=tuple(Peer(other.id) for other in others))
        self.core, self.siblings, self.had_rows = WorkerCore(state), siblings, []
        self.weights, self.is_replaced = first.weights, False
        self.info = msgspec.structs.replace(self.info, first_group_id=first.id)

    def run_step(self):
        self.had_rows.append(any(self.pipeline))
        step = len(self.had_rows) - 1
        if all(len(group.had_rows) > step for group in self.siblings):
            are_busy = any(group.had_rows[step] for group in self.siblings)
            self.world.empty_steps += not all(group.had_rows[step] for group in self.siblings) and are_busy
            for group in self.siblings:
                group.later(self.world.step_seconds(), partial(group.finish_step, are_busy))

    def die(self):
        """The others take a moment to notice. One that has lost power meanwhile is never seen to die."""
        if not self.dead and self.thaws != NEVER:
            super().die()
            for group in self.siblings:
                self.world.at(self.world.now + self.world.rng.random() * self.world.faulty, group.die)


class GroupsWorld(World):
    empty_steps = 0

    def start_worker(self, role, small=False):
        num_groups, num_stages = self.rng.choice([1, 2, 3]), self.rng.choice([1, 2])
        if num_groups == 1:
            return super().start_worker(role, small)
        groups = [Group(self, role, num_stages, small) for _ in range(num_groups)]
        for group in groups:
            group.join(groups)


if __name__ == "__main__":
    main(GroupsWorld)
