"""Stands in for the `WeightManager` in every data-parallel group but the first."""

from kvbaton.server.protocol.generations import Ledger
from kvbaton.server.protocol.messages import LoadFailure, Poll, Prepared
from kvbaton.server.worker.groups import OtherGroups


class WeightManagerProxy:
    """Repeats the status of the first group's manager, which decides for all the groups."""

    def __init__(self, groups: OtherGroups) -> None:
        self._groups = groups
        self.ledger: Ledger | None = None

    @property
    def is_loading(self) -> bool:
        return self._groups.weights.is_loading

    @property
    def failure(self) -> LoadFailure | None:
        return self._groups.weights.failure

    def on_ledger(self, ledger: Ledger | None) -> None:
        if ledger and ledger.is_news_to(self.ledger):
            self.ledger = ledger

    def on_poll(self, router_id: str, poll: Poll) -> Prepared | None:
        prepared = self._groups.weights.prepared
        if poll.update and prepared and prepared.update_id == poll.update.id:
            return prepared
        return None
