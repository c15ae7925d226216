"""The published plain-MLA models at full size, with no weights."""

import json

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from kvbaton.cli.flags import OptionReader
from kvbaton.engine.cache.pool import ModelFields
from kvbaton.engine.checkpoint.loader import WeightLoader
from kvbaton.engine.checkpoint.reader import dummy_stored_tensor
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.models.rope import RotaryTables
from kvbaton.engine.options import EngineOptions
from kvbaton.kernels.reference import ReferenceOps
from tests.support import ROOT, tiny
from tests.support.sizing import sizes

FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}
YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
# transformers' defaults are V3's and GLM-4.7-Flash's sizes. These are the other keys of each `config.json`.
V3 = FP8 | {"max_position_embeddings": 163840, "rope_scaling": YARN | {"factor": 40}, "num_nextn_predict_layers": 1}
K2 = FP8 | {
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 131072,
    "rope_theta": 50000.0,
    "rope_scaling": YARN | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0},
    "num_nextn_predict_layers": 0,
}
FLASH = {"rope_theta": 1e6, "partial_rotary_factor": 1.0, "num_nextn_predict_layers": 1}
# By its file in configs/: its model_type, transformers' class, those keys, and its billions of weights without MTP.
PUBLISHED = {
    "deepseek-v3.1-8p8d": ("deepseek_v3", "DeepseekV3", V3, 671),
    "kimi-k2-16p16d": ("kimi_k2", "DeepseekV3", K2, 1026),
    "glm-4.7-flash": ("glm4_moe_lite", "Glm4MoeLite", FLASH, 30),
}


class MetaOps(ReferenceOps):
    device = torch.device("meta")

    def pack(self, weight, bias=None):
        return weight


class MetaLoader(WeightLoader):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.names = set()

    def experts(self, prefix, experts, *modules):
        """Tens of thousands of experts would take minutes one by one, so only each stack's first is really packed."""
        numbers = range(experts.start, experts.stop)
        self.names |= {f"{prefix}.{number}.{module}.weight" for number in numbers for module in modules}
        return super().experts(prefix, slice(experts.start, experts.start + 1), *modules)

    def read_raw(self, name, region=()):
        self.names.add(name)
        with torch.device("meta"):
            is_scale = name not in self._specs
            tensor = dummy_stored_tensor(self._checkpoint, name) if is_scale else torch.empty(self._specs[name].shape)
        return tensor[region]


@pytest.fixture(params=PUBLISHED)
def name(request):
    return request.param


@pytest.fixture
def theirs(name):
    _, kind, keys, _ = PUBLISHED[name]
    return getattr(transformers, f"{kind}Config")(dtype="bfloat16", **json.loads(json.dumps(keys)))


@pytest.fixture
def folder(name, theirs, tmp_path):
    return tiny.edit_config(tmp_path, **theirs.to_dict() | {"model_type": PUBLISHED[name][0]})


def test_its_tensors_are_those_that_transformers_saves(name, theirs):
    ours = parse_config(theirs.to_dict() | {"model_type": PUBLISHED[name][0]})
    with torch.device("meta"):
        model = getattr(transformers, f"{PUBLISHED[name][1]}ForCausalLM")(theirs)
    saved = revert_weight_conversion(model, model.state_dict())
    assert ours.without_mtp().tensor_shapes == {name: tuple(tensor.shape) for name, tensor in saved.items()}
    assert round(model.num_parameters() / 1e9) == PUBLISHED[name][3]
    assert (ours.has_mtp, ours.notices) == (bool(PUBLISHED[name][2].get("num_nextn_predict_layers")), ())


def test_it_builds_on_the_meta_device_from_every_tensor(folder):
    config = EngineConfig(EngineOptions(folder, load_format="dummy"))
    weights = MetaLoader(config.checkpoints["target"], MetaOps(), config.dtype, None, TensorParallelGroup())
    fields = {field.name: torch.empty(1, field.slots, field.width, device="meta") for field in config.layout.offsets}
    rotary = RotaryTables(config.context_length, 8, MetaOps.device)
    model = config.model.build(weights, ModelFields(fields, "target", config.page_size), rotary)
    assert {name for name in weights.names if "scale_inv" not in name} == config.model.tensors.keys()
    assert (len(model.layers), bool(model.mtp)) == (config.model.num_hidden_layers, config.model.has_mtp)


def test_its_shipped_deployment_fits(name, theirs, folder):
    flags = [f"--config={ROOT}/configs/{name}.yaml", f"--model-path={folder}"]
    options, figures = OptionReader("worker").read(["--dry-run", *flags]), sizes(*flags)
    keys, billions = PUBLISHED[name][2:]
    least = billions * (1 if "quantization_config" in keys else 2) / options.tp_size
    assert least < figures["weights per rank"] < 1.1 * least
    has_mtp = keys.get("num_nextn_predict_layers", 0)
    layer_bytes = 656 if options.kv_cache_dtype == "fp8_e4m3" else 2 * (512 + 64)
    carry_bytes = has_mtp * 4 * theirs.hidden_size / options.page_size
    assert figures["bytes per token"] == (theirs.num_hidden_layers + has_mtp) * layer_bytes + carry_bytes
    assert figures["pool capacity"] >= (options.context_length or theirs.max_position_embeddings)
    router = OptionReader("router").read(["--bootstrap=localhost:8998", f"--config={ROOT}/configs/{name}.yaml"])
    assert router.sampling_defaults == "model"
