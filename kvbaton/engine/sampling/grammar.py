"""Which tokens a grammar allows next."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.checkpoint.checkpoint import Checkpoint, read_text_files
from kvbaton.engine.errors import ErrorKind, SequenceError
from kvbaton.lru import LRU

MAX_CACHE_BYTES = 256 << 20
_MAX_CACHED = 128
_STACK_BYTES = 16 << 20  # four times what the router has tried each grammar on
_MAX_ITEMS_IN_ROW = 1 << 20  # llguidance's 2,000 would end an answer at an object with 500 optional properties

# llguidance does not say how much memory a grammar takes, and a short one can take much, as `a{200000}` does. But
# filling memory takes time. A grammar counts for the larger estimate; long constants came closest to both.
_BYTES_PER_CHAR = 512
_BYTES_PER_CPU_SECOND = 256 << 20

# Gives a checkpoint's text files a `tokenizer.json`, if its vocabulary is in another form.
ConvertVocabulary = Callable[[dict[str, bytes]], dict[str, bytes]]


@dataclass(eq=False)
class CompiledGrammar:
    """Copies of `matcher` share its lexer, which grows as they are used, and stays broken once one of them fails."""

    matcher: Any
    num_bytes: float  # an estimate
    is_broken: bool = False


class _Progress(NamedTuple):
    compiled: CompiledGrammar
    matcher: Any
    num_consumed: int


class GrammarMatchers:
    """An llguidance matcher for each sequence. They are only a cache: any of them can be rebuilt from the tokens.

    `submit` may be called from any thread, and the rest from the one that runs steps.
    """

    def __init__(self, checkpoint: Checkpoint, convert_vocabulary: ConvertVocabulary = dict) -> None:
        self._checkpoint = checkpoint
        self._convert_vocabulary = convert_vocabulary
        self._progress: dict[str, _Progress] = {}  # by sequence
        self.errors: dict[str, SequenceError] = {}  # by sequence: why its grammar cannot go on
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._lock = threading.Lock()  # of the three below, which are by grammar
        self._compiling: dict[str, Future[CompiledGrammar]] = {}
        self._cached: LRU[str, CompiledGrammar] = LRU()
        self._alive: WeakValueDictionary[str, CompiledGrammar] = WeakValueDictionary()  # cached, or held elsewhere

    @cached_property
    def _tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        checkpoint = self._checkpoint
        text = self._convert_vocabulary(read_text_files(checkpoint.folder))["tokenizer.json"].decode()
        return LLTokenizer(text, checkpoint.config.vocab_size, list(checkpoint.eos_token_ids) or None)

    def submit(self, grammar: str) -> Future[CompiledGrammar]:
        """Done at once if the grammar is compiled already. Callers may get the same future, so none may cancel it.

        For as long as the future is kept, the grammar stays compiled, even if the cache has no room for it.
        """
        with self._lock:
            compiled = self._alive.get(grammar)
            if compiled and not compiled.is_broken:
                self._cached.use(grammar, compiled)
                self._trim()
                done: Future[CompiledGrammar] = Future()
                done.set_result(compiled)
                return done
            if grammar not in self._compiling:
                usual = threading.stack_size(_STACK_BYTES)  # the first task starts the thread
                self._compiling[grammar] = self._thread.submit(self._compile_and_cache, grammar)
                threading.stack_size(usual)
            return self._compiling[grammar]

    def _compile_and_cache(self, grammar: str) -> CompiledGrammar:
        try:
            compiled = self._compile(grammar)
            with self._lock:
                self._alive[grammar] = compiled
                self._cached.use(grammar, compiled)
                self._trim()
            return compiled
        finally:
            with self._lock:
                del self._compiling[grammar]

    def _compile(self, grammar: str) -> CompiledGrammar:
        from llguidance import LLMatcher, LLParserLimits

        tokenizer = self._tokenizer
        started = time.thread_time()
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(max_items_in_row=_MAX_ITEMS_IN_ROW))
        matcher.compute_bitmask()  # the first mask is the slow one
        seconds = time.thread_time() - started
        return CompiledGrammar(matcher, max(len(grammar) * _BYTES_PER_CHAR, seconds * _BYTES_PER_CPU_SECOND))

    def _trim(self) -> None:
        """For bytes the largest goes first, so that one huge grammar cannot push out all the ordinary ones."""
        cached = self._cached
        if len(cached) > _MAX_CACHED:
            cached.evict()
        while sum(compiled.num_bytes for compiled in cached.values()) > MAX_CACHE_BYTES:
            del cached[max(cached, key=lambda grammar: cached[grammar].num_bytes)]

    def keep_only(self, sequence_ids: Collection[str]) -> None:
        self._progress = {id: progress for id, progress in self._progress.items() if id in sequence_ids}
        self.errors = {id: error for id, error in self.errors.items() if id in sequence_ids}

    def allowed_tokens(self, id: str, grammar: str, answer: list[int], num_drafts: int) -> Tensor:
        """The mask after `answer`, whose last `num_drafts` tokens may yet be rejected."""
        progress = self._progress.get(id)
        if progress is None or progress.compiled.is_broken:
            compiled = self.submit(grammar).result()
            progress = _Progress(compiled, compiled.matcher.deep_copy(), num_consumed=0)
        started = time.thread_time()
        allowed = self._advance(id, progress, answer, num_drafts)
        progress.compiled.num_bytes += (time.thread_time() - started) * _BYTES_PER_CPU_SECOND
        return allowed

    def _advance(self, id: str, progress: _Progress, answer: list[int], num_drafts: int) -> Tensor:
        compiled, matcher, num_consumed = progress
        num_committed = len(answer) - num_drafts
        matcher.consume_tokens(answer[num_consumed:num_committed])
        self._progress[id] = _Progress(compiled, matcher, num_committed)
        if num_drafts:
            matcher = matcher.deep_copy()
            if matcher.try_consume_tokens(answer[num_committed:]) < num_drafts:
                # A draft breaks the grammar. It will be rejected, so this row's sample is never used.
                return torch.ones(self._tokenizer.vocab_size, dtype=torch.bool)
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        if matcher.is_error():
            compiled.is_broken = True
            message = f"the grammar cannot go on: {matcher.get_error().splitlines()[0]}"
            self.errors[id] = SequenceError(ErrorKind.GRAMMAR, message)
        return torch.from_numpy(bits.view(np.bool_))
