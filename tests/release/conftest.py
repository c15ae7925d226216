from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/bits.json"))
assert RELEASES, "no release is recorded"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that `record.py` wrote for a release."""
    return request.param
