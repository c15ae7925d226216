"""Lists the GPUs that the Triton kernels are built for. This module imports no torch."""

from typing import NamedTuple

from kvbaton.refusals import InputError


class Card(NamedTuple):
    capability: int  # 90 is sm_90
    names: str
    shared_bytes: int  # the most shared memory that one thread block may have
    has_fp8: bool = True

    @property
    def target(self) -> str:
        return f"sm_{self.capability}"


CARDS = {
    card.capability: card
    for card in (
        Card(80, "A100", 163 << 10, has_fp8=False),
        Card(89, "RTX 4090, L40S", 99 << 10),
        Card(90, "H100, H200", 227 << 10),
        Card(100, "B200", 227 << 10),
    )
}


def find_card(name: str, capability: int) -> Card:
    if capability not in CARDS:
        supported = "; ".join(f"{card.names} ({card.target})" for card in CARDS.values())
        raise InputError(f"--device cuda does not support the {name} (sm_{capability}). It supports: {supported}")
    return CARDS[capability]
