"""Settles, or refuses, all that can be known of a worker before it loads a weight. Imports no torch."""

import math
import os
from collections import defaultdict
from dataclasses import replace
from functools import cached_property

from kvbaton.engine.cache.layout import ITEM_BYTES, PageLayout
from kvbaton.engine.checkpoint import hub
from kvbaton.engine.checkpoint.checkpoint import Checkpoint, open_checkpoint
from kvbaton.engine.checkpoint.formats import FLOAT, FP8, BlockFormat, WeightFormat, has_block_formats
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.distributed.parallel_sizes import Stage, split_layers
from kvbaton.engine.hardware import find_gpus
from kvbaton.engine.models.family import ModelConfig
from kvbaton.engine.models.registry import parse_config, parse_without_draft_layers
from kvbaton.engine.options import DEFAULT_CHUNK_SIZES, EngineOptions
from kvbaton.engine.scheduler.tuner import MAX_AUTO_DEPTH
from kvbaton.engine.speculative.registry import DRAFT_LAYERS
from kvbaton.kernels.cards import find_card
from kvbaton.refusals import InputError, NoRoomError
from kvbaton.rounding import cdiv, divisors

_DEFAULT_POOL_TOKENS = 32768
_DEFAULT_MEMORY_SHARE = 0.8
_MIN_POOL_PAGES = 2
_LEAST_GPU_PAGE_SIZE = 64  # only for the default size. An attention kernel's tile of keys then lies in one page


class EngineConfig:
    """The flags with every `auto` resolved, checked against the checkpoints' configs and file headers.

    `checkpoints` has the served model as "target", and a standalone draft model, if there is one, as "draft".
    """

    def __init__(self, options: EngineOptions, check_gpus: bool = True) -> None:
        """Without `check_gpus`, this host need not have the GPUs that the options ask for."""
        if options.model_path is None:
            raise InputError("--model-path is missing")
        self.options = options
        self.backend = self._choose_backend()
        self.checkpoints = {"target": self._open(hub.pin(options.model_path, options.revision))}
        self.model = self.checkpoints["target"].config
        self.speculative_algorithm = self._choose_speculative_algorithm()
        if options.speculative_draft_model_path:
            self.checkpoints["draft"] = self._open_draft_model(options.speculative_draft_model_path)
        self.dtype = self.model.dtype if options.dtype == "auto" else options.dtype
        self.matmul_dtype = self._choose_product_dtype()
        self.cache_dtype = self._choose_cache_dtype()
        self.context_length = self._choose_context_length()
        self.parallel_sizes = options.parallel_sizes
        self.num_shards = self._choose_num_shards()
        self._check_dp_size()
        self.stages = self._choose_stages()
        self.num_local_ranks = max(1, self.parallel_sizes.num_ranks // options.nnodes)
        self._models = [checkpoint.config for checkpoint in self.checkpoints.values()]
        self.page_size = self._choose_page_size()
        self.chunk_size = options.chunked_prefill_size or DEFAULT_CHUNK_SIZES[options.device]
        self._check_draft_depth()
        columns = [column for model in self._models for column in model.batch_columns(self.page_size)]
        self.batch_columns = list(dict.fromkeys(columns))  # without repeats
        self.layout = self._lay_out_pages()
        if options.device == "cuda" and check_gpus:
            self._check_gpus()

    def _choose_page_size(self) -> int:
        if self.options.page_size:
            return self.options.page_size
        page_size = max(model.DEFAULT_PAGE_SIZE for model in self._models)
        return max(page_size, _LEAST_GPU_PAGE_SIZE) if self.options.device == "cuda" else page_size

    def _lay_out_pages(self) -> PageLayout:
        page_fields = {
            owner: list(checkpoint.config.page_fields(self.cache_dtype, self.page_size))
            for owner, checkpoint in self.checkpoints.items()
        }
        if self.options.enable_return_routed_experts:
            if not self.model.routed_experts.layers:
                raise InputError(f"--enable-return-routed-experts is set, but {self.options.model_path} has no experts")
            page_fields["target"].append(self.model.routed_experts.page_field(self.page_size))
        if "draft" in page_fields:  # the last stage has all of a draft model
            page_fields["draft"] = [field._replace(layer=None) for field in page_fields["draft"]]
        pad_slots = self.backend == "triton"
        return PageLayout(page_fields, self.page_size, pad_slots, self.num_shards, self.parallel_sizes.tp)

    def _check_gpus(self) -> None:
        has_fp8_weights = any(FP8 in checkpoint.formats.values() for checkpoint in self.checkpoints.values())
        for gpu in list(find_gpus().values())[: self.num_local_ranks]:
            if find_card(gpu.model, gpu.capability).has_fp8:
                continue
            if self.cache_dtype == "fp8_e4m3":
                raise InputError(f"the {gpu.model} has no FP8, so it cannot take --kv-cache-dtype fp8_e4m3")
            if has_fp8_weights and self.options.quantization != "int8":
                raise InputError(f"the {gpu.model} has no FP8, so FP8 weights need --quantization int8")

    def _open(self, path: str) -> Checkpoint[ModelConfig]:
        parse = parse_without_draft_layers if self.options.no_draft_layers else parse_config
        checkpoint = open_checkpoint(path, parse, dummy=self.options.load_format == "dummy")
        return replace(checkpoint, repeats_dummies=self.options.device == "cuda")

    def _open_draft_model(self, path: str) -> Checkpoint[ModelConfig]:
        draft = self._open(path)
        if not draft.config.CAN_DRAFT_FOR_OTHERS:
            raise InputError(
                f"--speculative-draft-model-path is a {draft.config.model_type}, whose recurrent layers cannot take "
                "back a rejected draft; use a draft model without such layers, or --speculative-algorithm ngram"
            )
        if draft.config.vocab_size != self.model.vocab_size:
            raise InputError(f"the draft model's vocab_size is {draft.config.vocab_size}, not {self.model.vocab_size}")
        if any(spec.split is Split.MAPPED for spec in draft.config.tensors.values()):
            raise InputError(f"{path} cannot be a draft model, because only the target model has its tables looked up")
        return replace(draft, config=draft.config.without_mtp())

    def _choose_backend(self) -> str:
        backend = self.options.kernel_backend
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if self.options.device == "cpu":
            if backend == "triton" and not interpreted:
                raise InputError("--kernel-backend triton needs --device cuda, or TRITON_INTERPRET=1 to run on the CPU")
            return "cpu" if backend == "auto" else backend
        if backend not in ("auto", "triton"):
            raise InputError(f"--kernel-backend {backend} runs only on --device cpu")
        if interpreted:
            raise InputError("TRITON_INTERPRET=1 runs only on --device cpu")
        return "triton"

    def _choose_product_dtype(self) -> str:
        """Returns the dtype that matmuls multiply in. Tensor cores multiply in the weights' dtype."""
        products = self.options.cpu_products
        if products == "auto":
            # A draft model must not change the answer, so only the served model counts.
            products = "int8" if has_block_formats(self.checkpoints["target"].formats.values()) else "float32"
        if self.backend == "cpu" or (self.backend == "reference" and products == "int8"):
            return products
        if self.options.cpu_products in ("bfloat16", "int8"):
            raise InputError(f"--cpu-products {products} needs the cpu backend, and this is {self.backend}")
        return self.dtype

    def _choose_cache_dtype(self) -> str:
        """Attention multiplies in integers if the cache has them."""
        asked = self.options.kv_cache_dtype
        if asked == "auto":
            return "int8" if self.matmul_dtype == "int8" else self.dtype
        if asked == "int8" and self.backend == "triton":
            raise InputError("--kv-cache-dtype int8 needs the cpu backend; on a GPU, fp8_e4m3 is as small")
        return asked

    def _choose_speculative_algorithm(self) -> str:
        algorithm = self.options.speculative_algorithm
        has_draft_model = bool(self.options.speculative_draft_model_path)
        if algorithm == "auto":
            if has_draft_model:
                return "standalone"
            return self.model.drafter or "none"
        if algorithm in DRAFT_LAYERS and algorithm != self.model.drafter:
            if self.options.no_draft_layers:
                raise InputError(
                    f"--speculative-algorithm {algorithm} needs the layers that --no-draft-layers leaves out"
                )
            hint = f"; its own drafter is {self.model.drafter}" if self.model.drafter else ""
            lack = f"{self.options.model_path} has no {DRAFT_LAYERS[algorithm]}"
            raise InputError(f"--speculative-algorithm is {algorithm}, but {lack}{hint}")
        if (algorithm == "standalone") != has_draft_model:
            raise InputError("--speculative-algorithm standalone and --speculative-draft-model-path go together")
        return algorithm

    @property
    def draft_block_size(self) -> int | None:
        """Returns the most tokens that the drafter can propose, if it proposes them all in one pass."""
        return self.model.draft_block_size if self.speculative_algorithm == self.model.drafter else None

    @property
    def _page_draft_limit(self) -> int:
        """Returns the most drafts, from any source, that a step may verify without spoiling a page."""
        return min(model.MAX_DRAFT_DEPTH for model in self._models)

    def _check_draft_depth(self) -> None:
        block_size = self.draft_block_size
        if block_size and self.max_drafts > block_size:
            raise InputError(f"--speculative-num-steps {self.max_drafts} is past the dspark_block_size of {block_size}")
        limit = self._page_draft_limit
        if self.max_drafts > limit:
            raise InputError(f"--speculative-num-steps {self.max_drafts} is past this model's limit of {limit}")

    def _choose_context_length(self) -> int:
        limit = self.model.max_position_embeddings
        length = self.options.context_length or limit
        if length > limit:
            raise InputError(f"--context-length {length} is past the model's limit of {limit}")
        return length

    def _choose_num_shards(self) -> int:
        tp_size = self.parallel_sizes.tp
        num_shards = self.options.tp_slices or tp_size
        valid = divisors(math.gcd(*self.model.sharded_sizes()))
        for flag, value in (("--tp-size", tp_size), ("--tp-slices", num_shards)):
            if value not in valid:
                raise InputError(f"{flag} {value} does not divide this model; these do: {', '.join(map(str, valid))}")
        if num_shards % tp_size:
            raise InputError(f"--tp-slices {num_shards} is not a multiple of --tp-size {tp_size}")
        return num_shards

    def _check_dp_size(self) -> None:
        """Checks that each rank gets at least one expert. The experts need not divide evenly."""
        dp_size = self.parallel_sizes.dp
        if dp_size == 1:
            return
        if not self.model.routed_experts.layers:
            raise InputError("--dp-size must be 1 for a model without experts; use --decode-workers for replicas")
        most = self.model.fewest_experts // self.parallel_sizes.tp
        if dp_size > most:
            raise InputError(f"--dp-size {dp_size} leaves a rank without experts; at this --tp-size, 1 to {most} work")
        if self.backend == "reference":
            raise InputError("--dp-size must be 1 with --kernel-backend reference, which rounds no expert's output")

    def _choose_stages(self) -> list[Stage]:
        num_layers = self.model.num_hidden_layers
        pp_size = self.parallel_sizes.pp
        starts = self.model.stage_starts
        if len(starts) < min(pp_size, num_layers):
            raise InputError(
                f"--pp-size {pp_size} is too large, since this model's stages can start only at layers "
                f"{', '.join(map(str, starts))}; 1 to {len(starts)} work"
            )
        if pp_size > num_layers:
            raise InputError(f"--pp-size {pp_size} leaves a stage without layers; 1 to {num_layers} work")
        return split_layers(num_layers, pp_size, starts, self.model.num_draft_layers)

    @property
    def fixed_draft_depth(self) -> int | None:
        """Returns the number of drafts in a step, or None if that number is tuned while serving."""
        if self.speculative_algorithm == "none":
            return 0
        steps = self.options.speculative_num_steps
        return None if steps == "auto" else int(steps)

    @property
    def max_drafts(self) -> int:
        if self.fixed_draft_depth is not None:
            return self.fixed_draft_depth
        return min(self.draft_block_size or MAX_AUTO_DEPTH, self._page_draft_limit)

    @property
    def longest_context_run(self) -> int:
        """Returns the most drafts that a sequence may take from its own context in a step, or 0."""
        if self.options.speculative_algorithm != "auto" or self.options.speculative_num_steps != "auto":
            return 0
        return self._page_draft_limit

    @property
    def speculation(self) -> str:
        """Names the sources of drafts and the depth, such as "mtp 3" or "context+mtp auto"."""
        algorithm = self.speculative_algorithm
        if self.longest_context_run:
            return "context auto" if algorithm == "none" else f"context+{algorithm} auto"
        return f"{algorithm} {'auto' if self.fixed_draft_depth is None else self.fixed_draft_depth}"

    @property
    def max_decode_rows(self) -> int:
        """Counts a full batch at the drafter's depth, and one run. Runs also take the rows that a batch leaves."""
        return self.options.max_running_requests * (self.max_drafts + 1) + self.longest_context_run

    @property
    def preemption_threshold(self) -> float:
        """Returns the difference in priority that one sequence must exceed to displace another."""
        options = self.options
        return math.inf if options.disable_priority_preemption else options.priority_scheduling_preemption_threshold

    @property
    def weight_bytes(self) -> int:
        """Returns the bytes of weights on the rank that has most."""
        return max(map(self.stage_weight_bytes, self.stages))

    @property
    def mapped_bytes(self) -> int:
        """Returns the bytes of the tables that are read from the checkpoint's files. No rank holds them."""
        formats = self.checkpoints["target"].formats
        sizes = {name: math.prod(spec.shape) for name, spec in self.model.tensors.items() if spec.split is Split.MAPPED}
        return int(sum(size * formats[name].bytes_per_weight(ITEM_BYTES[self.dtype]) for name, size in sizes.items()))

    def stage_weight_bytes(self, stage: Stage) -> int:
        """Returns the bytes of weights on each rank of a stage."""
        total = self._bytes_on_rank(self._tensor_bytes["target"], stage)
        draft = self._tensor_bytes.get("draft")
        if draft and stage.is_last:  # a draft model is small, so every rank of the last stage has all of it
            total += int(sum(tensor.copies * num_bytes for tensor, num_bytes in draft.items()))
        return total

    def bytes_of(self, checkpoint: Checkpoint[ModelConfig], stage: Stage) -> int:
        """Returns the bytes that the served model, or an update of it, takes on each rank of a stage."""
        return self._bytes_on_rank(self._count_bytes(checkpoint), stage)

    @cached_property
    def _tensor_bytes(self) -> dict[str, dict[TensorSpec, float]]:
        return {owner: self._count_bytes(checkpoint) for owner, checkpoint in self.checkpoints.items()}

    def _bytes_on_rank(self, tensor_bytes: dict[TensorSpec, float], stage: Stage) -> int:
        return int(sum(self._copies_on_rank(tensor, stage) * num_bytes for tensor, num_bytes in tensor_bytes.items()))

    def _copies_on_rank(self, tensor: TensorSpec, stage: Stage) -> float:
        """Returns how many copies of a tensor each rank of a stage has, which is a fraction if ranks divide it."""
        if tensor.is_embedding:
            copies = float(self.model.embeds_on(stage))
            if stage.is_last:
                copies += tensor.copies - 1  # the embedding's other copies are output heads
        else:
            copies = tensor.copies if stage.has(tensor.layer) else 0
        if tensor.sharded:
            copies /= self.parallel_sizes.tp
        if tensor.is_expert:
            copies /= self.parallel_sizes.dp
        return copies

    def _count_bytes(self, checkpoint: Checkpoint[ModelConfig]) -> dict[TensorSpec, float]:
        """Returns the bytes of one copy of all the tensors that have each spec.

        A layer's experts are counted together, since a large model has 60,000 of their matrices.
        """
        totals: dict[TensorSpec, float] = defaultdict(float)
        for name, tensor in checkpoint.config.tensors.items():
            weight_format = FLOAT if tensor.widened else checkpoint.formats[name]
            spec = tensor._replace(expert=0) if tensor.is_expert else tensor
            totals[spec] += math.prod(tensor.shape) * self._bytes_per_weight(weight_format)
        return totals

    def _bytes_per_weight(self, weight_format: WeightFormat) -> float:
        if self.options.quantization == "int8" and not weight_format.stays_with_int8:
            return 1
        if self.backend == "triton" and isinstance(weight_format, BlockFormat):
            return weight_format.gpu_bytes_per_weight()
        return weight_format.bytes_per_weight(ITEM_BYTES[self.dtype])

    def num_pool_pages(self, free_bytes: int) -> int:
        """Returns how many pages to allocate, given the bytes that a rank has free before it loads its weights."""
        self.check_weights_fit(free_bytes)
        return min(self._num_pages_on(stage, free_bytes) for stage in self.stages)

    def check_weights_fit(self, free_bytes: int) -> None:
        budget = self._memory_budget(free_bytes)
        if self.weight_bytes > budget:
            raise NoRoomError(
                f"the weights do not fit: they take {self.weight_bytes / 1e9:.3g} GB on a rank, which may use "
                f"{budget / 1e9:.3g} GB of the {free_bytes / 1e9:.3g} GB that it has (see --mem-fraction-static); "
                "divide the model among hosts or GPUs with --tp-size or --pp-size, "
                "or use a quantized checkpoint or --quantization int8"
            )

    @property
    def memory_share(self) -> float:
        """Returns the share of the free memory that weights and pools may take."""
        default_share = 1.0 if self.options.max_total_tokens else _DEFAULT_MEMORY_SHARE
        return self.options.mem_fraction_static or default_share

    def _memory_budget(self, free_bytes: int) -> float:
        """Returns the bytes that a rank's weights and pool may take together."""
        return free_bytes * self.memory_share

    def _num_pages_on(self, stage: Stage, free_bytes: int) -> int:
        options = self.options
        page_bytes = len(self.layout.bytes_of(stage))
        budget = self._memory_budget(free_bytes)
        required = cdiv(options.max_total_tokens, self.page_size) if options.max_total_tokens else _MIN_POOL_PAGES
        weight_bytes = self.stage_weight_bytes(stage)
        fitting = int(budget - weight_bytes) // page_bytes
        if fitting < required:
            raise NoRoomError(
                f"the pool does not fit: {required * self.page_size} tokens take "
                f"{required * page_bytes / 1e9:.3g} GB and the weights {weight_bytes / 1e9:.3g} GB, "
                f"of {budget / 1e9:.3g} GB for a rank (see --max-total-tokens and --mem-fraction-static)"
            )
        if options.max_total_tokens:
            return required
        if options.mem_fraction_static or options.device == "cuda":
            return fitting
        for_tokens = cdiv(max(_DEFAULT_POOL_TOKENS, self.context_length), self.page_size)
        for_requests = 2 * options.max_running_requests  # matters with large pages: one each, and one to grow into
        return min(fitting, max(for_tokens, for_requests))
