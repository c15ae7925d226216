"""The file in which the bootstrap service keeps its state."""

import pytest

from kvbaton.server.protocol.generations import Ledger, WeightGeneration
from kvbaton.server.state_file import StateFile

FIRST = Ledger("deployment", 0, WeightGeneration(weights_id=b"\xff\x00"))
SECOND = FIRST.followed_by(WeightGeneration("v1", weights_id=b"\x01"))


def test_a_write_that_fails_is_logged_and_leaves_the_last_state_whole(tmp_path, caplog):
    path = str(tmp_path / "state")
    file = StateFile(path, Ledger)
    file.save(FIRST)
    (tmp_path / "state.next").mkdir()
    file.save(SECOND)
    assert "cannot write" in caplog.text
    assert StateFile(path, Ledger).state == FIRST


def test_another_file_is_refused_and_not_overwritten(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match="notes is not a state file"):
        StateFile(str(tmp_path / "notes"), Ledger)
    assert (tmp_path / "notes").read_text() == "mine"
