"""Holds what an operator's flags decide about the fields of every request."""

from dataclasses import dataclass
from typing import Self

from kvbaton.text.options import DEFAULT_MAX_LOGPROBS, TextOptions

WHOLE_VOCABULARY = -1  # as a number of alternatives, in a flag or a request


@dataclass(frozen=True)
class RequestRules:
    max_logprobs: int = DEFAULT_MAX_LOGPROBS
    scheduling_policy: str = "auto"
    high_values_first: bool = False
    default_priority: int = 0

    @classmethod
    def from_options(cls, options: TextOptions) -> Self:
        # SGLang's flag alone brings SGLang's order, which is the one that its clients expect.
        is_sglang_order = options.enable_priority_scheduling and not options.schedule_low_priority_values_first
        asks_for_priorities = options.enable_priority_scheduling or options.schedule_high_priority_values_first
        return cls(
            max_logprobs=options.max_logprobs,
            scheduling_policy="priority" if asks_for_priorities else options.scheduling_policy,
            high_values_first=options.schedule_high_priority_values_first or is_sglang_order,
            default_priority=options.default_priority_value,
        )

    def honours_priority(self, has_tenants: bool) -> bool:
        """Lets one tenant displace another's requests only if the operator has asked for priorities."""
        if self.scheduling_policy == "auto":
            return not has_tenants
        return self.scheduling_policy == "priority"

    def scheduled_priority(self, given: int | None) -> int:
        """Returns a request's priority as the scheduler takes it, where a lower one always goes first."""
        if self.scheduling_policy == "fcfs":
            return 0
        priority = self.default_priority if given is None else given
        return -priority if self.high_values_first else priority
