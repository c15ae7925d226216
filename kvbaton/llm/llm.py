"""The Python entry point. A call becomes the HTTP body that means the same, so it has HTTP's defaults and bits."""

import os
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any, TypeVar

from kvbaton.cli.flags import OptionReader
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import open_update
from kvbaton.engine.fingerprint import weights_id
from kvbaton.engine.offline import Engine
from kvbaton.llm.batch import Answered, check_grammars, run_requests
from kvbaton.llm.draft_copy import DraftCopy
from kvbaton.llm.outputs import RequestOutput, ScoreOutput, to_completion, to_logprobs
from kvbaton.llm.params import SamplingParams
from kvbaton.refusals import InputError
from kvbaton.server.api.generation.field_table import is_known
from kvbaton.server.api.generation.logprobs import whole_prompt
from kvbaton.server.api.generation.prepare import prepare_chat, prepare_completion
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.schema import ChatRequest, CompletionRequest
from kvbaton.server.api.generation.seeds import DRAW_SEED, SEED_BITS
from kvbaton.server.api.http.body import Body, validate_body
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.description import describe_model
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.text.formats.jinja import read_template
from kvbaton.text.options import TextOptions
from kvbaton.text.tiktoken_vocabulary import with_tokenizer_json
from kvbaton.text.tokenizer import make_tokenizer
from kvbaton.tools.convert import default_model

# A dict has vLLM's `prompt` or `prompt_token_ids`, and perhaps more fields.
Prompt = str | Sequence[int] | dict[str, Any]
Messages = list[dict[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None  # for all the prompts, or one for each

B = TypeVar("B", bound=Body)

# The flags that mean something without a server.
_LLM_FLAGS = {field.name for field in fields(TextOptions)} | {"weight_version", "update_weights_in_place"}


def _read_options(keywords: dict[str, Any]) -> ServerOptions:
    options = OptionReader("serve").read_keywords(keywords)
    for field in fields(options):
        if field.name not in _LLM_FLAGS and getattr(options, field.name) != field.default:
            raise InputError(f"{field.name} is for `kvbaton serve`, and LLM runs in this process alone")
    sizes = options.parallel_sizes
    if sizes.num_ranks > 1:
        raise InputError(f"LLM has one rank; tp_slices={sizes.tp} gives the bits of {sizes.num_ranks}")
    if options.model_path is None:
        default_model.prepare()
        return replace(options, model_path=str(default_model.folder()))
    return options


def _plain(prompt: Any) -> Any:
    """Returns a prompt as text or as a list of ids, even if it came as a dict, a tuple, an array or a tensor."""
    if isinstance(prompt, dict):
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if hasattr(prompt, "tolist"):
        return prompt.tolist()
    return list(prompt) if isinstance(prompt, tuple) else prompt


def _as_batch(prompts: Any) -> list[Any]:
    """Takes one prompt or several, and returns a list of prompts."""
    if isinstance(prompts, dict):
        return [prompts]
    prompts = _plain(prompts)
    is_one = not isinstance(prompts, list) or (prompts and isinstance(prompts[0], int))
    return [prompts] if is_one else prompts


def _sampling_fields(params: Params, num_prompts: int) -> list[dict[str, Any]]:
    """Returns, for each prompt, its sampling parameters as the fields of an HTTP body."""
    if not isinstance(params, Sequence):
        params = [params or SamplingParams()] * num_prompts
    if len(params) != num_prompts:
        raise InputError(f"there are {len(params)} SamplingParams for {num_prompts} prompts")
    return [prompt_params.as_body() for prompt_params in params]


def _prompt_fields(prompt: Any) -> dict[str, Any]:
    """Returns a prompt as a completion's fields. vLLM's dicts may have others beside the text, such as `cache_salt`."""
    given = prompt if isinstance(prompt, dict) else {}
    others = {name: value for name, value in given.items() if name not in ("prompt", "prompt_token_ids")}
    return others | {"prompt": [_plain(prompt)]}


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    """Turns what would be an HTTP error into an InputError that begins with `what`."""
    try:
        yield
    except ApiError as error:
        raise InputError(f"{what}: {error}") from None


def _to_reply(request: GenerationRequest, answers: list[Answered], weights: WeightGeneration) -> RequestOutput:
    first = request.choices[0]
    prompt_logprobs = None
    if first.params.prompt_logprobs is not None:
        entries = list(whole_prompt(first, answers[0].total.prompt_logprobs))
        prompt_logprobs = to_logprobs(entries, first.params.prompt_logprobs, request.tokenizer)
    return RequestOutput(
        prompt=None,
        prompt_token_ids=first.prompt,
        prompt_logprobs=prompt_logprobs,
        outputs=[to_completion(request, index, answer.total) for index, answer in enumerate(answers)],
        num_cached_tokens=min(answer.choice.num_cached for answer in answers),
        seed=request.seed,
        weight_version=weights.name,
        system_fingerprint=weights.system_fingerprint,
    )


class LLM:
    """Runs a model in this process. `flags` are those of `kvbaton serve`, as keywords. Calls from threads take turns.

    `seed` decides the seeds of the requests that have none, so that a whole run can be repeated.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, *, seed: int | None = None, **flags: Any) -> None:
        seed = flags.pop("random_seed", seed)  # SGLang's name for it
        self._seeds = random.Random(None if seed == DRAW_SEED else seed)
        options = _read_options({"model_path": model} | flags)
        self._options = options
        self._engine = Engine(options, with_tokenizer_json)
        self._engine.warm_up()
        description = describe_model(self._engine.runner.config, served_name=None)
        self._tokenizer = make_tokenizer(description, options, read_template(options.chat_template))
        self._context_length = self._engine.runner.context_length
        self._version = options.weight_version or ""
        self._num_updates = 0
        self._draft_copy = DraftCopy()
        self._draft_copy.keep(self._engine.runner.config.checkpoints["target"], path=None)
        self._lock = threading.Lock()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True, **more: Any
    ) -> list[RequestOutput]:
        """Does what `/v1/completions` does. `more` has its other fields. Every prompt is checked before any is run."""
        batch = _as_batch(prompts)
        sampling = _sampling_fields(sampling_params, len(batch))
        requests = []
        for index, prompt in enumerate(batch):
            with _refusing(f"prompt {index}"):
                body = self._body(CompletionRequest, sampling[index] | more | _prompt_fields(prompt))
                requests.append(prepare_completion(body, self._tokenizer, self._context_length))
        replies = self._run(requests, use_tqdm)
        for reply, prompt in zip(replies, map(_plain, batch), strict=True):
            if isinstance(prompt, str):
                reply.prompt = prompt
        return replies

    def chat(
        self, messages: Messages | list[Messages], sampling_params: Params = None, *, use_tqdm: bool = True, **more: Any
    ) -> list[RequestOutput]:
        """Does what `/v1/chat/completions` does, for one conversation or several.

        `more` has that route's other fields, such as `tools`.
        """
        batch: list[Any] = [messages] if messages and isinstance(messages[0], dict) else messages
        sampling = _sampling_fields(sampling_params, len(batch))
        requests = []
        for index, conversation in enumerate(batch):
            num_logprobs = sampling[index]["logprobs"]  # a chat's body asks for these with two fields
            given = sampling[index] | {"logprobs": num_logprobs is not None, "top_logprobs": num_logprobs}
            with _refusing(f"conversation {index}"):
                body = self._body(ChatRequest, given | more | {"messages": conversation})
                requests.append(prepare_chat(body, self._tokenizer, self._context_length))
        return self._run(requests, use_tqdm)

    def score(
        self, prompts: Prompt | Sequence[Prompt], continuations: Prompt | Sequence[Prompt], *, use_tqdm: bool = True
    ) -> list[ScoreOutput]:
        """Returns the logprobs of each continuation after its prompt, or after a single prompt, computed once.

        A text is tokenised by itself, so a continuation should start with its space.
        """
        heads = [self._token_ids(prompt, add_special_tokens=True) for prompt in _as_batch(prompts)]
        tails = [self._token_ids(continuation, add_special_tokens=False) for continuation in _as_batch(continuations)]
        if len(heads) == 1:
            heads *= len(tails)
        if len(heads) != len(tails):
            raise InputError(f"there are {len(heads)} prompts for {len(tails)} continuations")
        if not all(heads):
            raise InputError("a prompt has no tokens, and nothing predicts a sequence's first")
        params = [SamplingParams(max_tokens=0, prompt_logprobs=0, logprob_start_len=len(head) - 1) for head in heads]
        sequences = [head + tail for head, tail in zip(heads, tails, strict=True)]
        replies = self.generate(sequences, params, use_tqdm=use_tqdm)
        scores = []
        for tail, reply in zip(tails, replies, strict=True):
            rows = filter(None, reply.prompt_logprobs or ())
            logprobs = [row[token].logprob for row, token in zip(rows, tail, strict=True)]
            scores.append(ScoreOutput(tail, logprobs, reply.num_cached_tokens))
        return scores

    def update_weights(self, model_path: str | os.PathLike[str], weight_version: str | None = None) -> bool:
        """Does what `/update_weights_from_disk` does, and returns whether the weights differ from the last ones.

        A checkpoint that is missing, truncated or misshapen, or that has NaN or infinity, raises and changes nothing.
        """
        with self._lock:
            served = self._engine.runner.config.checkpoints["target"]
            checkpoint, source = open_update(served, WeightSource(os.fspath(model_path), self._draft_copy.path))
            changed = self._engine.update_weights(checkpoint, self._options.update_weights_in_place)
            self._draft_copy.keep(checkpoint, source.draft_path)
            self._num_updates += 1
            self._version = weight_version or f"update-{self._num_updates}"
        return changed

    def _body(self, kind: type[B], given: dict[str, Any]) -> B:
        """Validates a body, and gives it a seed.

        HTTP only lists an unknown field in the reply's `stats`. A caller gets no `stats`, so here it is an error.
        """
        for name in given:
            if not is_known(name):
                raise TypeError(f"{name} is not a field of a request")
        if given["seed"] in (None, DRAW_SEED):
            given = given | {"seed": self._seeds.getrandbits(SEED_BITS)}
        return validate_body(kind, given)

    def _token_ids(self, prompt: Any, add_special_tokens: bool) -> list[int]:
        given = _plain(prompt)
        if isinstance(given, str):
            return self._tokenizer.encode(given, self._context_length, add_special_tokens)
        return list(given)

    def _run(self, requests: list[GenerationRequest], use_tqdm: bool) -> list[RequestOutput]:
        with _refusing("a grammar"):
            check_grammars(requests)
        with self._lock:
            if not self._engine.runner.weights:
                raise RuntimeError("an update failed in place, so there are no weights until another succeeds")
            weights = WeightGeneration(self._version, weights_id=weights_id(self._engine.runner.newest.fingerprint))
            answers = run_requests(self._engine, requests, use_tqdm)
        return [_to_reply(request, choices, weights) for request, choices in zip(requests, answers, strict=True)]
