"""Says where an update's weights are, as plain data that messages can carry."""

from typing import NamedTuple


class WeightSource(NamedTuple):
    path: str
    draft_path: str | None = None  # has the MTP layer if `path` lacks one. None stands for the served checkpoint
