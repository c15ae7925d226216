from functools import cache

import pytest

from tests.support import tiny_gguf


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """Gives a family's model with every type in it, and its file. A test must change neither."""

    @cache
    def convert(variant):
        folder = tmp_path_factory.mktemp("gguf")
        model = tiny_gguf.convert(folder / "dequantized", variant)
        return model, model.write(folder / "tiny.gguf")

    return convert


@pytest.fixture
def editable(converted):
    """Gives a model whose metadata and list of tensors a test may change."""

    def copy(variant="glm flash"):
        model, _ = converted(variant)
        return tiny_gguf.Model(dict(model.metadata), dict(model.tensors), dict(model.mtp_tensors), model.dequantized)

    return copy
