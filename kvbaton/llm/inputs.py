"""Turns the arguments of `LLM`'s methods into the fields of an HTTP body for each prompt."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, islice, repeat
from numbers import Integral
from typing import Any

from kvbaton.llm.params import SamplingParams
from kvbaton.refusals import InputError
from kvbaton.server.api.http.json_object import Json

# A dict has vLLM's `prompt` or `prompt_token_ids`, and perhaps more fields.
Prompt = str | Sequence[int] | dict[str, Any]
Messages = list[dict[str, Any]]
# Each of these is for all the prompts, or has one item for each.
Params = SamplingParams | Iterable[SamplingParams] | None
Priorities = int | Iterable[int] | None

_END: Any = object()


def plain(prompt: Any) -> Any:
    """Returns a prompt as text or as a list, even if it came as a dict, a tuple, an array or a tensor."""
    if isinstance(prompt, dict):
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if hasattr(prompt, "tolist"):
        return prompt.tolist()
    return list(prompt) if isinstance(prompt, tuple) else prompt


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item


def as_batch(prompts: Any) -> Iterable[Any]:
    """Takes one prompt or conversation, or any iterable of them. It reads only a generator's first item."""
    if not isinstance(prompts, dict):
        prompts = plain(prompts)
    if isinstance(prompts, str | dict) or not isinstance(prompts, Iterable):
        return [prompts]
    rest = iter(prompts)
    head = list(islice(rest, 1))
    items = chain(head, rest)
    if head and (isinstance(head[0], int) or is_message(head[0])):
        return [list(items)]
    return prompts if isinstance(prompts, list) else items


def completion_bodies(batch: Iterable[Any], params: Params, priority: Priorities, more: Json) -> Iterator[Json]:
    """vLLM's prompt dicts may have other fields beside the text, such as `cache_salt`."""
    for prompt, sampling in _with_sampling(batch, params, priority):
        given = prompt if isinstance(prompt, dict) else {}
        others = {name: value for name, value in given.items() if name not in ("prompt", "prompt_token_ids")}
        yield sampling | more | others | {"prompt": [plain(prompt)]}


def chat_bodies(batch: Iterable[Any], params: Params, priority: Priorities, more: Json) -> Iterator[Json]:
    for messages, sampling in _with_sampling(batch, params, priority):
        num_logprobs = sampling["logprobs"]  # a chat's body asks for these with two fields
        logprobs = {"logprobs": num_logprobs is not None, "top_logprobs": num_logprobs}
        yield sampling | logprobs | more | {"messages": messages}


def _with_sampling(batch: Iterable[Any], params: Params, priority: Priorities) -> Iterator[tuple[Any, Json]]:
    """Yields each prompt with the fields that its `SamplingParams` and its priority stand for."""
    all_params = _one_for_each(SamplingParams() if params is None else params, "SamplingParams", batch)
    priorities = _one_for_each(priority, "priorities", batch)
    for prompt in batch:
        own_params = next(all_params, _END)
        own_priority = next(priorities, _END)
        if own_params is _END or own_priority is _END:
            raise InputError("there are more prompts than SamplingParams or priorities")
        sampling = own_params.as_body()
        if own_priority is not None:
            is_whole = isinstance(own_priority, Integral)  # as numpy's integers are
            sampling["priority"] = int(own_priority) if is_whole else own_priority
        yield prompt, sampling


def _one_for_each(given: Any, name: str, batch: Iterable[Any]) -> Iterator[Any]:
    if not isinstance(given, Iterable):
        return repeat(given)
    if isinstance(given, Sized) and isinstance(batch, Sized) and len(given) != len(batch):
        raise InputError(f"there are {len(given)} {name} for {len(batch)} prompts")
    return iter(given)
