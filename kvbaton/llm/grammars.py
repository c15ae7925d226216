"""Lets code without an event loop use the server's check of grammars."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvbaton.server.api.generation.grammar_checker import GrammarChecker
from kvbaton.server.api.generation.request import GenerationRequest


class BlockingGrammarChecker:
    """Compiles grammars in a process of their own, since a bad one could end the caller's."""

    def __init__(self) -> None:
        self._checker = GrammarChecker()
        self._loop: asyncio.AbstractEventLoop | None = None  # made for the first grammar

    def check(self, request: GenerationRequest) -> None:
        if request.grammar:
            self._run(self._checker.check(request.tokenizer, request.grammar, request.grammar_field))

    def close(self) -> None:
        if self._loop:
            self._run(self._checker.close())
            self._loop.close()

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._loop = self._loop or asyncio.new_event_loop()
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread runs an event loop already
            thread.submit(self._loop.run_until_complete, coroutine).result()
