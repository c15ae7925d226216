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
from kvbaton.llm.batch import check_grammars, run_requests
from kvbaton.llm.draft_copy import DraftCopy
from kvbaton.llm.outputs import RequestOutput, ScoreOutput, to_completion, to_logprobs
from kvbaton.llm.params import SamplingParams
from kvbaton.refusals import InputError
from kvbaton.server.api.generation.field_table import is_known
from kvbaton.server.api.generation.logprobs import whole_prompt
from kvbaton.server.api.generation.prepare import prepare_chat, prepare_completion
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.seeds import DRAW_SEED, SEED_BITS
from kvbaton.server.api.http.body import Body, validate_body
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.openai.schema import ChatRequest, CompletionRequest
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.description import describe_model
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.text.formats.jinja import read_template
from kvbaton.text.options import TextOptions
from kvbaton.text.tiktoken_vocabulary import with_tokenizer_json
from kvbaton.text.tokenizer import make_tokenizer
from kvbaton.tools.convert import default_model

Prompt = (
    str | Sequence[int] | dict[str, Any]
)  # a dict has vLLM's `prompt` or `prompt_token_ids`, and perhaps more fields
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
    """Text or a list of ids, also from an array or a tensor."""
    if isinstance(prompt, dict):
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    return prompt.tolist() if hasattr(prompt, "tolist") else list(prompt) if isinstance(prompt, tuple) else prompt


def _as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, dict):
        return [prompts]
    prompts = _plain(prompts)
    is_one = not isinstance(prompts, list) or (prompts and isinstance(prompts[0], int))
    return [prompts] if is_one else prompts


def _fields_for_each(params: Params, count: int) -> list[dict[str, Any]]:
    each = params if isinstance(params, Sequence) else [params or SamplingParams()] * count
    if len(each) != count:
        raise InputError(f"there are {len(each)} SamplingParams for {count} prompts")
    return [one.as_body() for one in each]


def _prompt_fields(prompt: Any) -> dict[str, Any]:
    """Returns a prompt as a completion's fields. vLLM's dicts may have others beside the text, such as `cache_salt`."""
    given = prompt if isinstance(prompt, dict) else {}
    others = {name: value for name, value in given.items() if name not in ("prompt", "prompt_token_ids")}
    return others | {"prompt": [_plain(prompt)]}


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise InputError(f"{what}: {error.openai_body()['error']['message']}") from None


class LLM:
    """A model in this process. `flags` are those of `kvbaton serve`, as keywords. Calls from threads take turns.

    `seed` decides the seeds of the requests that have none, so that a whole run can be repeated.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, *, seed: int | None = None, **flags: Any) -> None:
        seed = flags.pop("random_seed", seed)  # SGLang's name for it
        self._seeds = random.Random(None if seed == DRAW_SEED else seed)
        self._options = options = _read_options({"model_path": model} | flags)
        self._engine = Engine(options, with_tokenizer_json)
        self._engine.warm_up()
        description = describe_model(self._engine.runner.config, served_name=None)
        self._tokenizer = make_tokenizer(description, options, read_template(options.chat_template))
        self._context_length = self._engine.runner.context_length
        self._version = options.weight_version or ""
        self._num_updates = 0
        self._draft_copy = DraftCopy()
        self._draft_copy.keep(self._engine.runner.config.checkpoints["target"], path=None)
        self._turn = threading.Lock()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True, **more: Any
    ) -> list[RequestOutput]:
        """Does what `/v1/completions` does. `more` has its other fields. Every prompt is checked before any is run."""
        batch, requests = _as_batch(prompts), []
        for index, (prompt, given) in enumerate(zip(batch, _fields_for_each(sampling_params, len(batch)), strict=True)):
            with _refusing(f"prompt {index}"):
                body = self._body(CompletionRequest, given | more | _prompt_fields(prompt))
                requests.append(prepare_completion(body, self._tokenizer, self._context_length))
        replies = zip(self._run(requests, use_tqdm), map(_plain, batch), strict=True)
        return [replace(reply, prompt=prompt) if isinstance(prompt, str) else reply for reply, prompt in replies]

    def chat(
        self, messages: Messages | list[Messages], sampling_params: Params = None, *, use_tqdm: bool = True, **more: Any
    ) -> list[RequestOutput]:
        """As `/v1/chat/completions`, for one conversation or several. `more` has its other fields, such as `tools`."""
        batch: list[Any] = [messages] if messages and isinstance(messages[0], dict) else messages
        requests = []
        for index, (turns, given) in enumerate(zip(batch, _fields_for_each(sampling_params, len(batch)), strict=True)):
            given |= {"logprobs": given["logprobs"] is not None, "top_logprobs": given["logprobs"]}
            with _refusing(f"conversation {index}"):
                body = self._body(ChatRequest, given | more | {"messages": turns})
                requests.append(prepare_chat(body, self._tokenizer, self._context_length))
        return self._run(requests, use_tqdm)

    def score(
        self, prompts: Prompt | Sequence[Prompt], continuations: Prompt | Sequence[Prompt], *, use_tqdm: bool = True
    ) -> list[ScoreOutput]:
        """The logprobs of each continuation after its prompt, or after the one prompt, which is computed once.

        A text is tokenised by itself, so a continuation should start with its space.
        """
        heads = [self._token_ids(prompt, add_special_tokens=True) for prompt in _as_batch(prompts)]
        tails = [self._token_ids(continuation, add_special_tokens=False) for continuation in _as_batch(continuations)]
        heads *= len(tails) if len(heads) == 1 else 1
        if len(heads) != len(tails):
            raise InputError(f"there are {len(heads)} prompts for {len(tails)} continuations")
        if not all(heads):
            raise InputError("a prompt has no tokens, and nothing predicts a sequence's first")
        params = [SamplingParams(max_tokens=0, prompt_logprobs=0, logprob_start_len=len(head) - 1) for head in heads]
        replies = self.generate(
            [head + tail for head, tail in zip(heads, tails, strict=True)], params, use_tqdm=use_tqdm
        )
        scores = []
        for tail, reply in zip(tails, replies, strict=True):
            rows = filter(None, reply.prompt_logprobs or ())
            logprobs = [row[token].logprob for row, token in zip(rows, tail, strict=True)]
            scores.append(ScoreOutput(tail, logprobs, reply.num_cached_tokens))
        return scores

    def update_weights(self, model_path: str | os.PathLike[str], weight_version: str | None = None) -> bool:
        """Does what `/update_weights_from_disk` does, and returns whether the weights differ from the last ones.

        A checkpoint that is missing, cut or misshapen, or that has NaN or infinity, raises and changes nothing.
        """
        with self._turn:
            served = self._engine.runner.config.checkpoints["target"]
            checkpoint, source = open_update(served, WeightSource(os.fspath(model_path), self._draft_copy.path))
            changed = self._engine.update_weights(checkpoint, self._options.update_weights_in_place)
            self._draft_copy.keep(checkpoint, source.draft_path)
            self._num_updates += 1
            self._version = weight_version or f"update-{self._num_updates}"
        return changed

    def _body(self, kind: type[B], given: dict[str, Any]) -> B:
        """A caller has no `stats` in which to see an ignored field, so a name that nobody defines is an error."""
        if unknown := [name for name in given if not is_known(name)]:
            raise TypeError(f"{unknown[0]} is not a field of a request")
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
        with self._turn:
            if not self._engine.runner.weights:
                raise RuntimeError("an update failed in place, so there are no weights until another succeeds")
            weights = WeightGeneration(self._version, weights_id=weights_id(self._engine.runner.newest.fingerprint))
            answers = run_requests(self._engine, requests, use_tqdm)
        replies = []
        for request, choices in zip(requests, answers, strict=True):
            first, prompt_logprobs = request.choices[0], None
            if (count := first.params.prompt_logprobs) is not None:
                entries = list(whole_prompt(first, choices[0].total.prompt_logprobs))
                prompt_logprobs = to_logprobs(entries, count, self._tokenizer)
            reply = RequestOutput(
                prompt=None,
                prompt_token_ids=first.prompt,
                prompt_logprobs=prompt_logprobs,
                outputs=[to_completion(request, index, total) for index, (_, total) in enumerate(choices)],
                num_cached_tokens=min(choice.num_cached for choice, _ in choices),
                seed=request.seed,
                weight_version=weights.name,
                system_fingerprint=weights.system_fingerprint,
            )
            replies.append(reply)
        return replies
