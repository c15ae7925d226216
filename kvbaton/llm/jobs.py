"""Checks and tokenises the bodies of a call, as the server would, and makes a job of each."""

import random
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any, TypeVar

from kvbaton.llm.grammars import BlockingGrammarChecker
from kvbaton.llm.inputs import is_message, plain
from kvbaton.llm.request_loop import Job
from kvbaton.refusals import InputError
from kvbaton.server.api.generation.field_table import is_known
from kvbaton.server.api.generation.prepare import prepare_chat, prepare_completion
from kvbaton.server.api.generation.prompts import max_tokenized, render_chat
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.schema import ChatRequest, CompletionRequest
from kvbaton.server.api.generation.seeds import DRAW_SEED, SEED_BITS
from kvbaton.server.api.http.body import Body, validate_body
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.json_object import Json
from kvbaton.text.tokenizer import ModelTokenizer

B = TypeVar("B", bound=Body)


def _validated(kind: type[B], given: Json) -> B:
    """HTTP only lists an unknown field in the reply's `stats`. A caller gets no `stats`, so here it is an error."""
    for name in given:
        if not is_known(name):
            raise TypeError(f"{name} is not a field of a request")
    return validate_body(kind, given)


class JobMaker:
    """`seed` decides the seeds of the bodies that have none."""

    def __init__(self, tokenizer: ModelTokenizer, context_length: int, seed: int | None) -> None:
        self._tokenizer = tokenizer
        self._context_length = context_length
        self._seeds = random.Random(None if seed == DRAW_SEED else seed)

    def jobs(self, bodies: Iterable[Json], raises_for_mistakes: bool) -> Generator[Job, None, None]:
        """Yields a job for each body. That of a refused body has its error.

        With `raises_for_mistakes`, only a prompt that is too long gets such a job, and any other refusal raises.
        """
        with closing(BlockingGrammarChecker()) as grammars:
            for index, body in enumerate(bodies):
                is_chat = "messages" in body
                prompt = None if is_chat else body["prompt"][0]
                job = Job(index, text=prompt if isinstance(prompt, str) else None)
                try:
                    request = self._prepare(body, is_chat)
                    grammars.check(request)
                    job.request = request
                except ApiError as error:
                    job.refusal = f"{'conversation' if is_chat else 'prompt'} {index}: {error}"
                    if raises_for_mistakes and not self._is_for_a_long_prompt(error, body):
                        raise InputError(job.refusal) from None
                yield job

    def prompt_ids(self, prompt: Any, chat_fields: Json) -> list[int]:
        """Tokenises a prompt, or a conversation up to where its answer begins. The result may exceed the context."""
        given = plain(prompt)
        if not (isinstance(given, list) and given and is_message(given[0])):
            if chat_fields:
                raise TypeError(f"{next(iter(chat_fields))} is only for prompts that are conversations")
            return self._token_ids(given, add_special_tokens=True)
        try:
            body = _validated(ChatRequest, chat_fields | {"messages": given})
            return render_chat(body, self._tokenizer, max_tokenized(self._context_length)).tokens
        except ApiError as error:
            raise InputError(f"a conversation: {error}") from None

    def continuation_ids(self, continuation: Any) -> list[int]:
        return self._token_ids(plain(continuation), add_special_tokens=False)

    def _token_ids(self, given: Any, add_special_tokens: bool) -> list[int]:
        if isinstance(given, str):
            return self._tokenizer.encode(given, max_tokenized(self._context_length), add_special_tokens)
        if not isinstance(given, Iterable) or any(map(is_message, given)):
            raise InputError("give a text or token ids; a prompt, but no continuation, may also be a list of messages")
        return list(given)

    def _prepare(self, body: Json, is_chat: bool) -> GenerationRequest:
        if body["seed"] in (None, DRAW_SEED):
            body = body | {"seed": self._seeds.getrandbits(SEED_BITS)}
        if is_chat:
            return prepare_chat(_validated(ChatRequest, body), self._tokenizer, self._context_length)
        return prepare_completion(_validated(CompletionRequest, body), self._tokenizer, self._context_length)

    def _is_for_a_long_prompt(self, error: ApiError, body: Json) -> bool:
        """A `max_tokens` that leaves no room for any prompt is the caller's mistake, and not the prompt's fault."""
        if error.code != "context_length_exceeded":
            return False
        return error.param != "max_tokens" or int(body["max_tokens"] or 0) < self._context_length
