"""The kernel cache: damage is repaired, a complete one need not be writable, and a failure says what failed."""

import ctypes
import os
import signal
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from numba.core.codegen import JITCPUCodegen

from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.kernels.cpu import compiler, disk_cache
from kvbaton.kernels.cpu.compiler import Compiler
from tests.support import ROOT, tiny


class AddArgs(NamedTuple):
    number: float


class OtherArgs(NamedTuple):
    other_name: float


def add(arguments, task, scratch):
    scratch[0] = arguments[0].number + task


def run_add(kind=int):
    """With a new compiler, as a new process would."""
    loader, out = Compiler(), np.zeros(1, np.float32)
    with mock.patch.dict(compiler._LOADED, clear=True):
        (address,) = loader.addresses([(add, AddArgs, (kind,))])
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(address)
    args = np.array([kind(40)])
    kernel(args.ctypes.data, 2, out.ctypes.data)
    return out[0]


def run_script(script, prefix=()):
    command = [*prefix, sys.executable, "-c", f"from {__name__} import run_add\n{script}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture
def entry(tmp_path, monkeypatch):
    """The one file of a new cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert run_add() == 42
    (path,) = tmp_path.glob("**/*.add-*")
    return path


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda content: content[:-100], flip_a_bit])
def test_a_damaged_file_is_compiled_again(entry, damage, caplog, monkeypatch):
    entry.write_bytes(damage(entry.read_bytes()))
    assert run_add() == 42
    assert f"{entry} was damaged" in caplog.text
    monkeypatch.delattr(os, "fork")
    assert run_add() == 42


def test_a_process_loads_a_file_once(entry):
    variants = [(add, AddArgs, (int,))]
    first = Compiler().addresses(variants)
    entry.unlink()
    assert Compiler().addresses(variants) == first
    assert not entry.exists()


def test_a_read_only_cache_serves_what_it_has_and_names_itself_for_the_rest(entry, tmp_path):
    for path in [tmp_path, *tmp_path.rglob("*")]:
        path.chmod(0o555)
    as_any_user = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.getuid() == 0 else []
    done = run_script("print(run_add()); run_add(float)", as_any_user)
    for path in [tmp_path, *tmp_path.rglob("*")]:
        path.chmod(0o755)
    assert done.stdout == "42.0\n"
    assert f"OSError: cannot add to the kernel cache in {entry.parent}: Permission denied" in done.stderr


def test_a_warm_up_leaves_no_kernel_for_a_request_to_load(tmp_path, monkeypatch):
    """So one start makes a cache complete. This model has neither experts nor an MTP layer to load kernels early."""
    engine = tiny.engine(tiny.write_checkpoint(tmp_path, "plain", first_k_dense_replace=2), dtype="bfloat16")
    engine.warm_up()
    monkeypatch.delattr(Compiler, "_load")
    params = SequenceParams(max_tokens=9, temperature=1, prompt_logprobs=0)
    answers = engine.generate((tiny.prompt(length), params) for length in (1, 5, 60))
    assert [len(answer.tokens) for answer in answers] == [9] * 3


def test_a_full_disk_is_named_and_leaves_no_part_of_a_file(entry):
    entry.unlink()
    partial = disk_cache.working_file(entry, "partial")
    partial.symlink_to("/dev/full")
    with pytest.raises(OSError, match=f"{entry.parent}: No space left on device"):
        run_add()
    assert not entry.exists() and not partial.is_symlink()
    assert run_add() == 42


def test_a_file_that_another_has_claimed_is_left_until_last_and_taken_over_if_never_written(tmp_path):
    finished, abandoned, free = paths = [tmp_path / f"kernel-{number}" for number in range(3)]
    others = [disk_cache.claim_missing([path]) for path in (finished, abandoned)]
    assert [next(other) for other in others] == [finished, abandoned]
    ours = disk_cache.claim_missing(paths)
    assert next(ours) == free
    disk_cache.write(free, b"ours")
    disk_cache.write(finished, b"theirs")
    for other in others:
        other.close()
    assert list(ours) == [abandoned]


def test_another_kind_of_cpu_gets_a_file_of_its_own(entry, monkeypatch):
    monkeypatch.setattr(JITCPUCodegen, "magic_tuple", lambda self: ("another", "cpu", ""))
    assert run_add() == 42
    assert len(list(entry.parent.glob("*.add-*"))) == 2


def test_a_killed_child_is_an_error_and_its_parent_compiles_nothing(entry, monkeypatch):
    monkeypatch.setattr(compiler, "_run_child", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(ChildProcessError, match=r"compiling test_disk_cache\.add-\w+ ended with status -9"):
        run_add(float)


def test_a_kernel_that_does_not_compile_shows_why(entry, capfd):
    with pytest.raises(ChildProcessError, match="status 1"):
        Compiler().addresses([(add, OtherArgs, (int,))])
    assert "TypingError" in capfd.readouterr().err
