"""Lets a grammar reach a worker only after it has compiled, within limits, in a spare process."""

import asyncio
import hashlib
import logging
import os
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from typing import NamedTuple

from msgspec import json

from kvbaton.lru import LRU
from kvbaton.server.api.http.errors import ApiError
from kvbaton.text import grammar_probe
from kvbaton.text.tokenizer import ModelTokenizer

log = logging.getLogger(__name__)

_MAX_VERDICTS = 4096
_QUEUE_TIMEOUT_S = 10.0
# The probe limits its own time, so this is only for a probe that is not running at all.
_SILENCE_TIMEOUT_S = 30.0


class _GrammarKey(NamedTuple):
    tokenizer: ModelTokenizer
    digest: bytes


class GrammarChecker:
    """Compiles new grammars one at a time in a child process, the `grammar_probe`.

    The probe starts on first use, and again after each death. Verdicts are remembered, so a grammar
    that has been seen waits for nothing.
    """

    def __init__(self) -> None:
        # A verdict is the grammar's error, or an empty string for a good grammar.
        self._verdicts: LRU[_GrammarKey, str] = LRU()
        self._probe_lock = asyncio.Lock()
        self._probe: Process | None = None
        self._probe_tokenizer: ModelTokenizer | None = None

    async def check(self, tokenizer: ModelTokenizer, grammar: str, field: str) -> None:
        """Raises a 400 that names `field`, unless the grammar is safe to compile."""
        key = _GrammarKey(tokenizer, hashlib.sha256(grammar.encode()).digest())
        if key in self._verdicts:
            error = self._verdicts[key]
        else:
            error = await self._first_verdict(key, grammar)
        self._verdicts.use(key, error)
        if len(self._verdicts) > _MAX_VERDICTS:
            self._verdicts.evict()
        if error:
            raise ApiError(400, error, field)

    async def close(self) -> None:
        probe = self._probe
        self._probe = None
        if probe is not None:
            with suppress(ProcessLookupError):
                probe.kill()
            await probe.wait()

    async def _first_verdict(self, key: _GrammarKey, grammar: str) -> str:
        try:
            async with asyncio.timeout(_QUEUE_TIMEOUT_S):
                await self._probe_lock.acquire()
        except TimeoutError:
            message = f"a new schema may wait at most {_QUEUE_TIMEOUT_S:g} s for others to compile"
            raise ApiError(429, message, code="queue_full") from None
        try:
            if key in self._verdicts:  # a request further up the queue had the same grammar
                return self._verdicts[key]
            async with asyncio.timeout(_SILENCE_TIMEOUT_S):
                return await self._ask_probe(key.tokenizer, grammar)
        except (OSError, RuntimeError) as error:  # uvloop raises RuntimeError for a closed pipe
            log.warning("the grammar probe failed: %r", error)
            raise ApiError(503, "the schema could not be checked") from None
        finally:
            self._probe_lock.release()

    async def _ask_probe(self, tokenizer: ModelTokenizer, grammar: str) -> str:
        probe = await self._running_probe(tokenizer)
        assert probe.stdin and probe.stdout
        probe.stdin.write(json.encode(grammar) + b"\n")
        try:
            answer = await probe.stdout.readline()
        except asyncio.CancelledError:
            await self.close()  # or the probe's late answer would be taken for the next grammar's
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
            # A thread's own arena would count against the probe's memory limit.
            env=os.environ | {"MALLOC_ARENA_MAX": "1"},
            start_new_session=True,  # so that the terminal's Ctrl-C goes to the router alone
        )
        assert self._probe.stdin
        arguments = (tokenizer.definition, tokenizer.vocab_size, tokenizer.eos_token_ids or None)
        self._probe.stdin.write(json.encode(arguments) + b"\n")
        return self._probe
