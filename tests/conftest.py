import pytest
import tiny


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    return {name: tiny.write_checkpoint(root / name, name, shards=3 if name == "glm" else 1) for name in tiny.VARIANTS}
