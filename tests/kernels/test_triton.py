"""Real deployments run on the interpreted Triton backend, whose pool the host cannot read in place."""

import torch

from tests.kernels.backends import needs_triton
from tests.support import tiny, tiny_v4
from tests.support.deploy import WORKER, Served, body, flags
from tests.support.oracle import oracle

pytestmark = needs_triton
FEW_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2}
OPTIONS = WORKER | {"kernel_backend": "triton", "page_size": 4, "speculative_num_steps": 1}


def serve(folder, **options):
    return Served(folder, *flags(OPTIONS | options), env={"TRITON_INTERPRET": "1"}, forked=True)


def test_a_disaggregated_server_agrees_with_transformers(tmp_path):
    model = tiny_v4.write_checkpoint(tmp_path / "model", **tiny_v4.ONE_LAYER, **FEW_EXPERTS)
    request = body(10, 3, temperature=0)
    with serve(tmp_path, model_path=model) as server:
        reply = server.complete(request)
        assert server.log().count("interpreter) kernels") == 2
    (choice,) = reply["choices"]
    stats = reply["stats"]
    assert (stats["transferred_tokens"], stats["recomputed_tokens"]) == (9, 0) and stats["drafted_tokens"] > 0
    tokens = torch.tensor([request["prompt"] + choice["token_ids"][:-1]])
    expected = oracle(model)(tokens).logits[0, 9:].log_softmax(-1).max(-1)
    assert choice["token_ids"] == expected.indices.tolist()
    torch.testing.assert_close(torch.tensor(choice["logprobs"]["token_logprobs"]), expected.values, atol=1e-4, rtol=0)


def test_ranks_stages_and_groups_keep_one_ranks_bits_on_a_devices_pool(tmp_path):
    layers = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]}
    model = tiny.write_checkpoint(tmp_path / "model", "glm", index_topk=3, **layers, **FEW_EXPERTS)
    request = body(6, 3)

    def reply(**parallel_sizes):
        with serve(tmp_path, model_path=model, dtype="bfloat16", tp_slices=2, **parallel_sizes) as server:
            return server.complete(request)

    one_rank = reply(prefill_workers=0)
    for several in reply(prefill_pp_size=2, decode_dp_size=2), reply(prefill_tp_size=2, decode_pp_size=2):
        assert several["choices"] == one_rank["choices"]
        assert (several["stats"]["transferred_tokens"], several["stats"]["recomputed_tokens"]) == (5, 0)
