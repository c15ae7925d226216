"""One rank on the simulated device: the faults that it must catch, its memory, and weight updates."""

import weakref

import pytest
import torch

from gpu_checks.checkpoints import write_checkpoint
from gpu_checks.simulated.device import simulated_device
from gpu_checks.simulated.streams import DeviceFault
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import open_update
from kvbaton.engine.models.layers.moe import MoeRouter
from kvbaton.engine.offline import Engine
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.runner.device import download, free_memory, upload
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import plan_alone
from kvbaton.refusals import NoRoomError
from tests.gpu.steps import FLAGS, MODEL
from tests.kernels.backends import needs_triton

pytestmark = needs_triton
CUDA = torch.device("cuda", 0)


@pytest.fixture
def card():
    """No test here looks at a kernel's results, and the interpreter is slow."""
    with simulated_device() as card:
        card.runs_kernels = False
        yield card


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return [write_checkpoint(MODEL, tmp_path_factory.mktemp("model"), version) for version in range(2)]


def start(path, **flags):
    return Engine(EngineOptions(path, **FLAGS | {"max_running_requests": 1} | flags))


def decode(engine):
    return engine.runner.run_to_end(plan_alone([3, 1, 4], [1, 2], SequenceParams(max_tokens=4), num_drafts=1))


def update_of(engine, path):
    return open_update(engine.runner.config.checkpoints["target"], WeightSource(path))[0]


def test_a_download_has_its_values_only_after_a_wait(card):
    doubled = download(upload([1, 2], CUDA) * 2)
    assert doubled.tolist() == [-1, -1] and not card.waits
    torch.cuda.current_stream().record_event().synchronize()
    assert doubled.tolist() == [2, 4] and len(card.waits) == 1


def test_every_way_to_name_the_device_leads_to_it(card):
    made = torch.ones(1).to("cuda"), torch.tensor([1], device="cuda"), torch.ones(1, device="cuda").to("cuda")
    assert [(tensor.device, tensor.item()) for tensor in made] == [(CUDA, 1)] * 3


def test_a_capture_runs_nothing_and_a_replay_reads_its_inputs_anew(card):
    x, total = torch.ones(2, device=CUDA), torch.zeros(2, device=CUDA)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += 2 * x
    assert total.tolist() == [0, 0]
    for value in 3, 4:
        x.fill_(value)
        graph.replay()
    assert total.tolist() == [14, 14]
    del x
    with pytest.raises(DeviceFault, match="uses a freed tensor"):
        graph.replay()


def test_another_stream_does_not_wait_for_the_default_one(card):
    x = torch.zeros(1, device=CUDA)
    torch.cuda.synchronize()
    x += 1
    with torch.cuda.stream(torch.cuda.Stream(CUDA)):
        assert x.item() == 0
    assert x.item() == 1


@pytest.mark.parametrize(
    ("planted", "fault"),
    [
        (lambda router, weights: weights.sum().item(), r"waits during a capture: .* at test_simulated_device\.py"),
        (lambda router, weights: weights[weights > 0], "waits during a capture: index"),
        (lambda router, weights: weights * torch.ones(1, 1), "tensors on both the host and the device"),
        (lambda router, weights: router.ops.linear(torch.ones(1, 32), router.gate), "is given a host tensor"),
        (lambda router, weights: upload([1], CUDA), "copy between the host and the device is captured"),
    ],
    ids=["item", "mask", "host tensor in an op", "host tensor in a kernel", "upload"],
)
def test_a_fault_that_is_planted_in_a_layer_is_caught(card, paths, monkeypatch, planted, fault):
    route = MoeRouter.__call__

    def faulty_route(router, x, batch):
        chosen, weights = route(router, x, batch)
        planted(router, weights)
        return chosen, weights

    monkeypatch.setattr(MoeRouter, "__call__", faulty_route)
    with pytest.raises(DeviceFault, match=fault):
        start(paths[0]).warm_up()


@pytest.mark.parametrize("in_place", [False, True])
def test_an_update_is_captured_before_a_step_needs_it_and_frees_the_old_weights(card, paths, in_place):
    engine = start(paths[0])
    engine.warm_up()
    old_router = weakref.ref(engine.runner.newest.model.layers[0].mlp.router.gate.weight.allocation)
    assert engine.update_weights(update_of(engine, paths[1]), in_place)
    card.clear_record()
    decode(engine)
    assert (card.num_captures, card.num_replays, len(card.waits)) == (0, 2, 1)
    assert old_router() is None


def test_an_update_would_fail_if_the_graphs_memory_pool_lost_its_last_graph(card, paths):
    engine = start(paths[0])
    engine.warm_up()
    engine.runner.ops.launch._first_graph = None
    with pytest.raises(DeviceFault, match="whose graphs are all gone"):
        engine.update_weights(update_of(engine, paths[1]), in_place=True)


def test_memory_that_torch_has_cached_counts_as_room_for_an_update(card, paths):
    engine = start(paths[0])
    checkpoint = update_of(engine, paths[1])
    filler = torch.empty(free_memory(CUDA, 1) - 1000, dtype=torch.uint8, device=CUDA)
    assert not engine.runner.weights.has_room_for(checkpoint, num_kept=1)
    del filler
    assert torch.cuda.mem_get_info(CUDA)[0] <= 1000
    assert engine.runner.weights.has_room_for(checkpoint, num_kept=1)


def test_running_out_of_memory_while_loading_is_a_refusal_that_frees_what_was_loaded(card, paths):
    engine = start(paths[0])
    before = card.memory.allocated
    card.memory.capacity = before + 20_000  # as if another process had taken the rest
    with pytest.raises(
        NoRoomError, match=r"cuda:0 ran out of memory while loading .* --mem-fraction-static"
    ) as refusal:
        engine.runner.weights.load(update_of(engine, paths[1]))
    assert refusal.value and card.memory.allocated == before


def test_running_out_of_memory_for_the_pool_is_a_refusal(card, paths, monkeypatch):
    monkeypatch.setattr("kvbaton.engine.runner.runner.free_memory", lambda *_: 2 * card.memory.capacity)
    with pytest.raises(NoRoomError, match="ran out of memory while allocating the pool"):
        start(paths[0], max_total_tokens=None)
