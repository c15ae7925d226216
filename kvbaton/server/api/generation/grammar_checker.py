"""Lets no grammar reach a worker until it has compiled, within limits, in a process that holds no requests."""

import asyncio
import hashlib
import logging
import os
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

from msgspec import json

from kvbaton.lru import LRU
from kvbaton.server.api.http.errors import ApiError
from kvbaton.text import grammar_probe
from kvbaton.text.tokenizer import ModelTokenizer

log = logging.getLogger(__name__)

_MAX_VERDICTS = 4096
_QUEUE_TIMEOUT_S = 10.0
_SILENCE_TIMEOUT_S = 30.0  # the probe times itself, so this is only for one that is not running at all

_Key = tuple[ModelTokenizer, bytes]


class GrammarChecker:
    """New grammars take turns in one `grammar_probe`, which starts on first use and again after each death.

    Verdicts are remembered, so a grammar that has been seen waits for nothing.
    """

    def __init__(self) -> None:
        self._verdicts: LRU[_Key, str] = LRU()  # a grammar's error, which is empty if it has none
        self._turn = asyncio.Lock()
        self._probe: Process | None = None
        self._probe_tokenizer: ModelTokenizer | None = None

    async def check(self, tokenizer: ModelTokenizer, grammar: str, field: str) -> None:
        """Raises a 400 that names `field`, unless the grammar is safe to compile."""
        key = (tokenizer, hashlib.sha256(grammar.encode()).digest())
        error = self._verdicts[key] if key in self._verdicts else await self._first_verdict(key, grammar)
        self._verdicts.use(key, error)
        if len(self._verdicts) > _MAX_VERDICTS:
            self._verdicts.evict()
        if error:
            raise ApiError(400, error, field)

    async def close(self) -> None:
        probe, self._probe = self._probe, None
        if probe is not None:
            with suppress(ProcessLookupError):
                probe.kill()
            await probe.wait()

    async def _first_verdict(self, key: _Key, grammar: str) -> str:
        try:
            async with asyncio.timeout(_QUEUE_TIMEOUT_S):
                await self._turn.acquire()
        except TimeoutError:
            message = f"a new schema may wait at most {_QUEUE_TIMEOUT_S:g} s for others to compile"
            raise ApiError(429, message, code="queue_full") from None
        try:
            if key in self._verdicts:  # a request further up the queue had the same grammar
                return self._verdicts[key]
            async with asyncio.timeout(_SILENCE_TIMEOUT_S):
                return await self._ask_probe(key[0], grammar)
        except (OSError, RuntimeError) as error:  # the second is uvloop's, for a pipe that has closed
            log.warning("the grammar probe failed: %r", error)
            raise ApiError(503, "the schema could not be checked") from None
        finally:
            self._turn.release()

    async def _ask_probe(self, tokenizer: ModelTokenizer, grammar: str) -> str:
        probe = await self._running_probe(tokenizer)
        assert probe.stdin and probe.stdout
        probe.stdin.write(json.encode(grammar) + b"\n")
        try:
            answer = await probe.stdout.readline()
        except asyncio.CancelledError:
            await self.close()  # or its late answer would be taken for the next grammar's
            raise
        if answer:
            return json.decode(answer, type=str)
        status = await probe.wait()
        if status not in grammar_probe.LIMIT_BY_STATUS:
            raise ChildProcessError(f"it exited with status {status}")
        return grammar_probe.LIMIT_BY_STATUS[status]

    async def _running_probe(self, tokenizer: ModelTokenizer) -> Process:
        if self._probe and self._probe.returncode is None and self._probe_tokenizer is tokenizer:
            return self._probe
        await self.close()
        self._probe_tokenizer = tokenizer
        self._probe = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", grammar_probe.__name__),
            stdin=PIPE,
            stdout=PIPE,
            env=os.environ | {"MALLOC_ARENA_MAX": "1"},  # a thread's own arena would count against the memory limit
            start_new_session=True,  # so that the terminal's Ctrl-C goes to the router alone
        )
        assert self._probe.stdin
        arguments = (tokenizer.definition, tokenizer.vocab_size, tokenizer.eos_token_ids or None)
        self._probe.stdin.write(json.encode(arguments) + b"\n")
        return self._probe
