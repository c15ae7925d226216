"""In the block formats of safetensors files too, the path changes no token, logprob or draft."""

import pytest

from tests.engine.test_engine import REQUESTS, visible
from tests.kernels.test_instruction_sets import assert_same_on, runnable_targets
from tests.support import block_checkpoints as blocks
from tests.support import tiny
from tests.support.deploy import Cluster, Reference, body

# Each format compiles kernels of its own, so the quick suite has only Kimi's.
FORMATS = [pytest.param(name, marks=() if name == "int4" else pytest.mark.slow) for name in blocks.FORMATS]
SOME_REQUESTS = REQUESTS[::3]


def is_quantized(name):
    return blocks.is_projection(name) or "embed" in name or "indexer.w" in name


def write_sparse_model(folder, name):
    sizes = {"index_head_dim": 16, "index_n_heads": 16}
    return blocks.write_twins(folder, name, "deepseek", is_quantized, **sizes)[0]


def bits(answers):
    return visible(answers), [answer.drafts for answer in answers]


@pytest.mark.parametrize("name", FORMATS)
def test_batches_chunks_threads_retraction_and_speculation_change_nothing(tmp_path, name):
    path = write_sparse_model(tmp_path, name)

    def generate(**options):
        return tiny.engine(path, **options).generate(SOME_REQUESTS)

    alone = generate(max_running_requests=1, disable_radix_cache=True, weight_cache_size=0)
    assert 0 < sum(a.counts.accepted_tokens for a in alone) < sum(a.counts.drafted_tokens for a in alone)
    assert bits(generate(threads=2, chunked_prefill_size=100)) == bits(alone)
    crowded = generate(chunked_prefill_size=3, max_total_tokens=104)
    assert bits(crowded) == bits(alone) and any(answer.counts.retractions for answer in crowded)
    assert visible(generate(speculative_algorithm="none")) == visible(alone)


@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [
        ("int4", {"dp_size": 2}, {"tp_size": 2}),
        pytest.param("nvfp4", {"tp_size": 2}, {"pp_size": 2}, marks=pytest.mark.slow),
        pytest.param("awq", {"pp_size": 2}, {"tp_size": 2, "dp_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_hand_off_ranks_and_an_update_give_one_workers_bits(tmp_path_factory, name, prefill, decode):
    new_folder = tmp_path_factory.mktemp
    path, newer = (blocks.write_twins(new_folder("model"), name, "v3", is_quantized, seed)[0] for seed in (0, 1))
    blocks.wrap_as_kimi_k25(path)
    blocks.wrap_as_kimi_k25(newer)
    options = {"tp_slices": 2, "chunked_prefill_size": 7}
    router = {"open_admin_routes": True}
    with Cluster(new_folder("pair"), path, prefill=(), decode=(), router=router, **options) as cluster:
        workers = cluster.add_ranks("prefill", **prefill), cluster.add_ranks("decode", **decode)
        with Reference(new_folder("reference"), path, tp_slices=2) as reference:
            cluster.wait_for(*(leader for worker in workers for leader in worker.leaders))
            requests = [body(20 + 9 * number) for number in range(4)]
            replies = reference.check(cluster, requests, pages="pp_size" not in decode)
            before_update = reference.complete(body(25))
        assert all(reply["stats"]["transferred_tokens"] and reply["stats"]["drafted_tokens"] for reply in replies)

        cluster.update(newer)
        with Reference(new_folder("reference"), newer, tp_slices=2) as reference:
            (reply,) = reference.check(cluster, [body(25)], pages=False)
        assert reply["stats"]["transferred_tokens"] and reply["choices"] != before_update["choices"]

        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        refusal = cluster.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": [image]}]})
        assert refusal.status_code == 400 and "reads only text" in refusal.text


def model_bits(*paths):
    return [bits(tiny.engine(path).generate(REQUESTS[-8::3])) for path in paths]


@pytest.mark.slow
@pytest.mark.parametrize("target", runnable_targets(), ids=lambda target: target.cpu)
def test_a_model_has_the_same_bits_on_every_instruction_set(tmp_path, target):
    paths = [write_sparse_model(tmp_path / name, name) for name in ("int4", "awq", "nvfp4", "gptq int8")]
    assert_same_on(target, model_bits, *paths)
