"""Makes an error name the field that the client sent, when its request was translated first."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from kvbaton.server.api.http.errors import ApiError

_TOP_LEVEL_NAME = re.compile(r"[^.\[]*")


@dataclass(frozen=True)
class FieldNames:
    """Maps the fields of a completion or a chat request to a dialect's names, where those differ.

    A dialect that rebuilds a value, as with messages and tools, does not keep its keys and indices.
    Its paths must then stop at the field:

        names                                 values_are_copied   path           becomes
        {"stop": "sampling_params.stop"}      True                stop[1]        sampling_params.stop[1]
        {"messages": "input"}                 False               messages[3]    input
    """

    names: Mapping[str, str]
    values_are_copied: bool

    def in_dialect(self, path: str) -> str:
        inner_path = _TOP_LEVEL_NAME.sub("", path, count=1)
        name = path.removesuffix(inner_path)
        own_name = self.names.get(name, name)
        return own_name + inner_path if self.values_are_copied else own_name

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        """Renames the field of an `ApiError` that the block raises."""
        try:
            yield
        except ApiError as error:
            if error.param:
                error.param = self.in_dialect(error.param)
            raise
