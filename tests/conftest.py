import gc
import importlib
import itertools
import os
import sys
import tempfile
import zlib
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support import tiny, tiny_hybrid, tiny_v4, tiny_v41

gc.set_threshold(50_000)  # importing and compiling make many objects, and little garbage

LONGEST_FIRST = (
    "tools/convert/test_convert.py",
    "server/worker/test_degrees.py",
    "server/router/test_failover.py",
    "kernels/test_attention.py",
    "release/test_bits.py",
    "server/worker/test_stalls.py",
    "engine/test_engine.py",
    "server/router/test_updates.py",
    "server/api/test_page.py",
    "engine/models/deepseek_v4/test_paths.py",
    "server/worker/test_ranks.py",
    "server/test_simulation.py",
    "cli/test_serve.py",
    "engine/models/test_oracle.py",
    "kernels/test_triton.py",
    "kernels/test_triton_models.py",
    "docs/test_tutorial.py",
    "kernels/test_instruction_sets.py",
    "kernels/test_integer_attention.py",
    "server/worker/handoff/test_handoff.py",
    "release/test_promises.py",
    "server/api/test_dialects.py",
    "server/worker/test_pressure.py",
    "server/test_deepseek_v4.py",
    "install/test_docker.py",
    "server/test_traces.py",
    "server/router/test_roles.py",
    "install/helm/test_chart.py",
)


def pytest_configure(config):
    keep_packed_weights_apart(config)
    interpret_triton()


def keep_packed_weights_apart(config):
    """Gives the run a weight cache of its own, so that tiny checkpoints stay out of the user's.

    The fork server inherits the variable when a test module is imported, which is too early for a fixture.
    """
    folder = tempfile.TemporaryDirectory(prefix="kvbaton-weights-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["KVBATON_WEIGHT_CACHE_DIR"] = folder.name


def interpret_triton():
    """Without a GPU, Triton's kernels are interpreted. Triton reads that setting as it is imported.

    transformers imports Triton too, so this must come before any test module. The variable is not
    left set, because the engine refuses it beside `--device cuda`.
    """
    if sys.platform == "linux" and not torch.cuda.is_available():
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            importlib.import_module("kvbaton.kernels.triton.backend")
            importlib.import_module("triton.experimental.gluon")  # which the first launch would import


def pytest_collection_modifyitems(items):
    """The longest files start first, so that none is left to run alone at the end."""
    places = {Path(__file__).parent / name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI has all that the tests need, so there a test that skips itself has failed."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"no test may skip itself in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def own_seeds(request):
    if module := sys.modules.get("tests.support.deploy"):
        module.seeds = itertools.count(zlib.crc32(request.node.name.encode()) << 16)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    mla = {name: tiny.write_checkpoint(root / name, name, shards=3 if name == "glm" else 1) for name in tiny.VARIANTS}
    mla |= {name: tiny_hybrid.write_checkpoint(root / name, name) for name in tiny_hybrid.VARIANTS}
    mla |= {name: tiny_v41.write_checkpoint(root / name, **changes) for name, changes in tiny_v41.VARIANTS.items()}
    return mla | {name: tiny_v4.write_checkpoint(root / name, **changes) for name, changes in tiny_v4.VARIANTS.items()}


@pytest.fixture(scope="session")
def reference(tmp_path_factory, checkpoints):
    """A colocated deployment to compare with."""
    from tests.support.deploy import Reference

    with Reference(tmp_path_factory.mktemp("reference"), checkpoints["deepseek"]) as usual:
        yield usual


@pytest.fixture(scope="module")
def references(tmp_path_factory, checkpoints, request):
    """Others, started when first asked for. They end with their file, since even idle ones add up."""
    from tests.support.deploy import Reference

    with ExitStack() as stack:

        @cache
        def start(variant="deepseek", **options):
            if variant == "deepseek" and not options:
                return request.getfixturevalue("reference")
            return stack.enter_context(Reference(tmp_path_factory.mktemp("reference"), checkpoints[variant], **options))

        yield start


@pytest.fixture
def deploy(tmp_path_factory, checkpoints):
    from tests.support.deploy import Cluster

    with ExitStack() as stack:
        yield lambda variant="deepseek", **options: stack.enter_context(
            Cluster(tmp_path_factory.mktemp("cluster"), checkpoints[variant], **options)
        )


@pytest.fixture(scope="session")
def pair(tmp_path_factory, checkpoints):
    """One prefill and one decode worker, for the tests that leave them as they found them."""
    from tests.support.deploy import Cluster

    with Cluster(tmp_path_factory.mktemp("pair"), checkpoints["deepseek"], chunked_prefill_size=16) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def forced_pair(tmp_path_factory):
    from tests.support.deploy import Forced

    with Forced(tmp_path_factory.mktemp("forced")) as cluster:
        yield cluster


@pytest.fixture
def forced(forced_pair):
    """A shared deployment that writes what the test adds to its `script`. See `support/forced.py`."""
    yield forced_pair
    forced_pair.script.clear()
