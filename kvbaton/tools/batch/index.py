"""Knows which rows of the input have a result, and where in the output each of those is."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvbaton.refusals import InputError
from kvbaton.tools.batch.rows import Row, bad_row, read_rows

_SCHEMA = """
    PRAGMA cache_size = -32768; -- in KiB
    PRAGMA journal_mode = OFF;
    CREATE TABLE first_lines (custom_id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID;
    CREATE TABLE rows (
        line INTEGER PRIMARY KEY,
        id TEXT UNIQUE,
        can_be_sent INTEGER,
        start INTEGER, -- of its result in the output, in bytes; NULL if it has none
        size INTEGER,
        has_failed INTEGER DEFAULT 0
    );
"""


class Place(NamedTuple):
    start: int
    size: int


class Tally(NamedTuple):
    num_rows: int
    num_finished: int
    num_failed: int  # among the finished ones
    num_to_send: int


class RowIndex:
    """Reads the whole input into a temporary database, so memory does not grow with the number of rows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = sqlite3.connect("")  # SQLite deletes its file however the process ends
        self._database.executescript(_SCHEMA)
        for row in self._rows():
            values = (row.line, row.id, not row.problem)
            self._database.execute("INSERT INTO rows (line, id, can_be_sent) VALUES (?, ?, ?)", values)
        if not self.tally().num_rows:
            self.close()
            raise InputError(f"{path} has no rows")

    def close(self) -> None:
        self._database.close()

    def line_of(self, result_id: str) -> int | None:
        """Returns the line of the row that a result answers, or None if the input has no such row."""
        found = self._database.execute("SELECT line FROM rows WHERE id = ?", (result_id,)).fetchone()
        return found[0] if found else None

    def add_result(self, line: int, place: Place, has_failed: bool) -> None:
        """Notes a row's result. If the row has several, its first answer counts."""
        self._database.execute(
            "UPDATE rows SET start = ?, size = ?, has_failed = ? WHERE line = ? AND (start IS NULL OR has_failed)",
            (*place, has_failed, line),
        )

    def unfinished_rows(self) -> Iterator[Row]:
        """Reads the input again, and yields the rows that have no result."""
        for row in self._rows():
            query = "SELECT start FROM rows WHERE line = ? AND id = ?"
            found = self._database.execute(query, (row.line, row.id)).fetchone()
            if found is None:
                raise InputError(f"{self.path} has changed during the run, at line {row.line}; run the command again")
            if found[0] is None:
                yield row

    def places(self) -> Iterator[Place]:
        """Yields where the results are, in the order of their rows."""
        query = "SELECT start, size FROM rows WHERE start IS NOT NULL ORDER BY line"
        return map(Place._make, self._database.execute(query))

    def tally(self) -> Tally:
        query = "SELECT count(*), count(start), total(has_failed), total(can_be_sent AND start IS NULL) FROM rows"
        return Tally(*map(int, self._database.execute(query).fetchone()))

    def _rows(self) -> Iterator[Row]:
        """Yields the input's rows. One that repeats an earlier row's `custom_id` is a bad row."""
        for row in read_rows(self.path):
            first_line = row.line if row.custom_id is None else self._first_line(str(row.custom_id), row.line)
            if first_line == row.line:
                yield row
            else:
                yield bad_row(row.line, row.custom_id, f"custom_id is a duplicate of that on line {first_line}")

    def _first_line(self, custom_id: str, line: int) -> int:
        if self._database.execute("INSERT OR IGNORE INTO first_lines VALUES (?, ?)", (custom_id, line)).rowcount:
            return line
        query = "SELECT line FROM first_lines WHERE custom_id = ?"
        return int(self._database.execute(query, (custom_id,)).fetchone()[0])
