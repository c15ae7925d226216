"""Says which tokens a grammar allows next, with llguidance."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from kvbaton.engine.checkpoint.checkpoint import Checkpoint
from kvbaton.engine.errors import ErrorKind, SequenceError
from kvbaton.engine.models.family import ModelConfig
from kvbaton.lru import LRU

MAX_CACHE_BYTES = 256 << 20
_MAX_CACHED = 128
_STACK_BYTES = 16 << 20  # four times what the router has tried each grammar on
# llguidance's default of 2,000 would end an answer at an object with 500 optional properties.
_MAX_ITEMS_IN_ROW = 1 << 20

# llguidance does not say how much memory a grammar takes, and a short one can take much, as
# `a{200000}` does. But filling memory takes time. So a grammar counts for the larger of two
# estimates, from its length and from its compile time. Long constants came closest to both.
_BYTES_PER_CHAR = 512
_BYTES_PER_CPU_SECOND = 256 << 20

# Gives a checkpoint's text files a `tokenizer.json`, if its vocabulary is in another form.
ConvertVocabulary = Callable[[dict[str, bytes]], dict[str, bytes]]


@dataclass(eq=False)
class CompiledGrammar:
    """Holds a matcher for sequences to copy.

    The copies share its lexer, which grows as they are used, and stays broken once one copy fails.
    """

    matcher: Any
    num_bytes: float  # an estimate
    is_broken: bool = False


class GrammarCompiler:
    """Compiles grammars on a thread of its own, and caches them. Any thread may call `submit`."""

    def __init__(
        self,
        checkpoint: Checkpoint[ModelConfig],
        convert_vocabulary: ConvertVocabulary | None = None,
    ) -> None:
        self._checkpoint = checkpoint
        self._convert_vocabulary = convert_vocabulary
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._lock = threading.Lock()  # guards the three mappings below, whose keys are grammars
        self._compiling: dict[str, Future[CompiledGrammar]] = {}
        self._cached: LRU[str, CompiledGrammar] = LRU()
        # These are the grammars that are cached, or that something else still refers to.
        self._alive: WeakValueDictionary[str, CompiledGrammar] = WeakValueDictionary()

    @cached_property
    def tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        checkpoint = self._checkpoint
        files = checkpoint.text_files()
        if self._convert_vocabulary:
            files = self._convert_vocabulary(files)
        eos_token_ids = list(checkpoint.eos_token_ids) or None
        return LLTokenizer(files["tokenizer.json"].decode(), checkpoint.config.vocab_size, eos_token_ids)

    def submit(self, grammar: str) -> Future[CompiledGrammar]:
        """Starts to compile the grammar. The future is done at once if it is compiled already.

        Callers may get the same future, so none may cancel it. For as long as the future is kept,
        the grammar stays compiled, even if the cache has no room for it.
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
                usual_size = threading.stack_size(_STACK_BYTES)  # the first task starts the thread
                self._compiling[grammar] = self._thread.submit(self._compile_and_cache, grammar)
                threading.stack_size(usual_size)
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

        tokenizer = self.tokenizer
        started = time.thread_time()
        limits = LLParserLimits(max_items_in_row=_MAX_ITEMS_IN_ROW)
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask is the slow one
        seconds = time.thread_time() - started
        num_bytes = max(len(grammar) * _BYTES_PER_CHAR, seconds * _BYTES_PER_CPU_SECOND)
        return CompiledGrammar(matcher, num_bytes)

    def _trim(self) -> None:
        """Frees bytes from the largest grammar first, so that a huge one cannot push out the rest."""
        cached = self._cached
        if len(cached) > _MAX_CACHED:
            cached.evict()
        while sum(compiled.num_bytes for compiled in cached.values()) > MAX_CACHE_BYTES:
            del cached[max(cached, key=lambda grammar: cached[grammar].num_bytes)]


class GrammarMatcher:
    """Follows one sequence's answer through its grammar."""

    def __init__(self, compiler: GrammarCompiler, grammar: str) -> None:
        self.error: SequenceError | None = None  # why the grammar cannot go on
        self._compiler = compiler
        self._grammar = grammar
        self._start()

    def _start(self) -> None:
        self._compiled = self._compiler.submit(self._grammar).result()
        self._matcher = self._compiled.matcher.deep_copy()
        self._num_consumed = 0

    def allowed_tokens(self, answer: list[int], num_drafts: int) -> np.ndarray:
        """Returns the mask after `answer`, whose last `num_drafts` tokens may yet be rejected."""
        if self._compiled.is_broken:  # perhaps by another sequence
            self._start()
        started = time.thread_time()
        allowed = self._advance(answer, num_drafts)
        self._compiled.num_bytes += (time.thread_time() - started) * _BYTES_PER_CPU_SECOND
        return allowed

    def _advance(self, answer: list[int], num_drafts: int) -> np.ndarray:
        matcher = self._matcher
        num_committed = len(answer) - num_drafts
        matcher.consume_tokens(answer[self._num_consumed : num_committed])
        self._num_consumed = num_committed
        if num_drafts:
            matcher = matcher.deep_copy()
            if matcher.try_consume_tokens(answer[num_committed:]) < num_drafts:
                # A draft breaks the grammar. It will be rejected, so this row's sample is never used.
                return np.ones(self._compiler.tokenizer.vocab_size, np.bool_)
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        if matcher.is_error():
            self._compiled.is_broken = True
            reason = matcher.get_error().splitlines()[0]
            self.error = SequenceError(ErrorKind.GRAMMAR, f"the grammar cannot go on: {reason}")
        return bits.view(np.bool_)
