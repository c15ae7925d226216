"""Runs as a disposable process, which compiles each new grammar and is killed by any that costs too much.

llguidance recurses as deep as a schema's references lead, and nothing interrupts a compile, so the only safe way to
learn what a grammar costs is to try it where a crash does no harm.

Every line, in or out, is JSON. The first line in has `LLTokenizer`'s arguments, and each later one a grammar. The
answer to a grammar is its error, which is empty if it compiles.
"""

import json
import os
import resource
import signal
import sys
import threading

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_COMPILE_S = 2.0  # of CPU time, so that load does not count. 512 forced tools of 8 properties take 0.7 s.
MAX_COMPILE_BYTES = 512 << 20
_STACK_BYTES = 4 << 20  # a quarter of what a worker compiles on, so whatever passes here is safe there

# Why the process died, by its exit status. Rust aborts when an allocation fails.
LIMIT_BY_STATUS = {
    -signal.SIGPROF: f"a schema may take at most {MAX_COMPILE_S:g} s to compile",
    -signal.SIGABRT: f"a schema may take at most {MAX_COMPILE_BYTES} bytes of memory to compile",
    -signal.SIGSEGV: f"a schema may take at most {_STACK_BYTES} bytes of stack to compile; this one is nested too "
    "deep, counting through $ref",
}


def _limit_memory() -> None:
    wanted = psutil.Process().memory_info().vms + MAX_COMPILE_BYTES
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    limit = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
    resource.setrlimit(resource.RLIMIT_AS, (limit, ceiling))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _compile_error(tokenizer: LLTokenizer, grammar: str) -> str:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    if not matcher.is_error():
        return ""
    first, *rest = matcher.get_error().splitlines()
    causes = [line for line in rest if line.startswith("error: ")]  # a bad regex's comes after the quoted pattern
    return " ".join(line[:300] for line in [first, *causes[:1]])


def _answer(tokenizer: LLTokenizer, grammar: str) -> None:
    signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_S)  # SIGPROF has no handler, so it ends the process
    error = _compile_error(tokenizer, grammar)
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps(error), flush=True)


def main() -> None:
    """Compiles on other threads. The main thread only reads, so it sees at once that the router has died."""
    tokenizer = None
    threading.stack_size(_STACK_BYTES)
    for line in sys.stdin.buffer:
        if not line.endswith(b"\n"):
            break
        if tokenizer is None:
            tokenizer = LLTokenizer(*json.loads(line))
            _limit_memory()
        else:
            threading.Thread(target=_answer, args=(tokenizer, json.loads(line))).start()
    os._exit(0)


if __name__ == "__main__":
    main()
