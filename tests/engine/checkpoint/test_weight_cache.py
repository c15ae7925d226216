"""Workers map one file of packed weights, which is never stale, never trusted if damaged, and never in the way."""

import errno
import os
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils._pytree import tree_leaves

from kvbaton.cli.flags import OptionReader
from kvbaton.cli.serve_dry_run import serve_dry_run
from kvbaton.cli.worker_plan import plan_workers
from kvbaton.engine.checkpoint import loader
from kvbaton.engine.checkpoint.reader import WeightReader
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import open_update
from kvbaton.engine.checkpoint.weight_cache import folder as cache_folder
from kvbaton.engine.checkpoint.weight_cache import keys
from kvbaton.engine.checkpoint.weight_cache.folder import CacheFolder, file_name, keeping_alive
from kvbaton.engine.checkpoint.weight_cache.packed_file import PackedWriter
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.engine.models.deepseek_v4.test_checkpoints import WIDE, quantized
from tests.support import tiny, tiny_v4
from tests.support.deploy import until
from tests.support.resources import leave_disk_space, leave_memory

MB = 10**6


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVBATON_WEIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    return tiny.write_checkpoint(tmp_path / "model", "deepseek")


@pytest.fixture
def reads(monkeypatch):
    """Lists the tensors that are read from any checkpoint."""
    names = []
    read_raw = WeightReader.read_raw
    monkeypatch.setattr(WeightReader, "read_raw", lambda *args: names.append(args[1]) or read_raw(*args))
    return names


def bits(engine):
    params = SequenceParams(max_tokens=4, temperature=1, logprobs=1, prompt_logprobs=1)
    (answer,) = engine.generate([(tiny.prompt(14), params)])
    return engine.runner.newest.fingerprint, answer.tokens, answer.logprobs, answer.drafts


def private_bits(path, **options):
    return bits(tiny.engine(path, weight_cache_size=0, **options))


def files(cache):
    return sorted(file for file in cache.iterdir() if file.suffix != ".json")


def fallbacks(engine):
    return engine.runner.weights.num_cache_fallbacks


def test_a_second_engine_maps_the_file_reads_no_weight_and_has_the_same_bits(cache, tmp_path, reads):
    path = tiny_v4.write_checkpoint(tmp_path / "model", lambda tensors: quantized(tensors)[0], **WIDE)
    expected = private_bits(path, page_size=16)
    assert not cache.exists()
    assert bits(tiny.engine(path, page_size=16)) == expected
    reads.clear()
    second = tiny.engine(shutil.copytree(path, tmp_path / "copy").as_posix(), page_size=16)
    assert bits(second) == expected and not reads
    (file,) = files(cache)
    assert file.stat().st_mode & 0o777 == 0o600
    address = second.runner.newest.model.layers[0].mlp.shards.first.stack.down.data.data_ptr()
    (mapping,) = (each for each in psutil.Process().memory_maps(grouped=False) if contains(each, address))
    assert (mapping.path, mapping.perms) == (str(file), "r--s")


def contains(mapping, address):
    start, stop = (int(bound, 16) for bound in mapping.addr.split("-"))
    return start <= address < stop


def test_whatever_changes_the_bytes_changes_the_file(cache, model, monkeypatch):
    def count_after(**options):
        tiny.engine(model, **options)
        return len(files(cache))

    assert count_after() == count_after(page_size=4, speculative_algorithm="none", kv_cache_dtype="fp8_e4m3") == 1
    changes = [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"tp_slices": 2}, {"cpu_products": "bfloat16"}]
    assert [count_after(**options) for options in changes] == [2, 3, 4, 5]
    tiny.edit_config(model, draft_vocab_size=100)
    assert count_after() == 6
    monkeypatch.setattr(keys, "_code_digest", lambda: "the next release")
    assert count_after() == 7


def test_a_checkpoint_that_is_overwritten_with_its_size_and_time_kept_is_packed_again(cache, model, monkeypatch):
    monkeypatch.setattr(
        "kvbaton.engine.checkpoint.file_stamps._COARSEST_TICK_NS", -(10**9)
    )  # so that the digest is remembered at once
    old = bits(tiny.engine(model))
    assert list(cache.glob("*.json"))
    weights = Path(model, "model.safetensors")
    status = weights.stat()
    with weights.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(torch.tensor(3.0).numpy().tobytes())
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert bits(tiny.engine(model)) == private_bits(model) != old


def test_a_checkpoint_that_changes_while_it_is_packed_leaves_no_file(cache, model, monkeypatch):
    finish = PackedWriter.finish

    def overwrite_first(*args):
        tiny.write_checkpoint(Path(model), "deepseek", seed=1)
        return finish(*args)

    monkeypatch.setattr(PackedWriter, "finish", overwrite_first)
    engine = tiny.engine(model)
    assert bits(engine) == private_bits(model)
    assert (files(cache), fallbacks(engine)) == ([], 1)


def test_a_damaged_file_is_packed_again(cache, model, caplog):
    expected = bits(tiny.engine(model))
    (file,) = files(cache)
    good = file.read_bytes()

    def flipped(offset):
        return good[:offset] + bytes([good[offset] ^ 1]) + good[offset + 1 :]

    offsets = (0, 16, 20, 52, 60, 4000, len(good) // 2, len(good) - 1)  # each field of the header, a tensor, the index
    for number, damaged in enumerate([b"", good[:-1], good + b"\0", *map(flipped, offsets)], 1):
        file.unlink()
        file.write_bytes(damaged)
        engine = tiny.engine(model)
        assert caplog.text.count("is damaged") == number
    assert bits(engine) == expected and fallbacks(engine) == 0


def test_engines_that_start_together_pack_once(cache, model, reads):
    tiny.engine(model, weight_cache_size=0)
    once = len(reads)
    with ThreadPoolExecutor(3) as threads:
        engines = list(threads.map(lambda _: tiny.engine(model), range(3)))
    assert len(reads) == 2 * once and len(files(cache)) == 1
    assert not any(map(fallbacks, engines))


def test_packing_shows_its_progress_and_frees_each_value_before_it_makes_the_next(cache, model, monkeypatch, caplog):
    made = []
    keep = PackedWriter.keep

    def watched(make):
        assert not any(tensor() is not None for tensor in made)
        value = make()
        made.extend(weakref.ref(part) for part in tree_leaves(value) if isinstance(part, torch.Tensor))
        return value

    monkeypatch.setattr(PackedWriter, "keep", lambda self, name, make: keep(self, name, lambda: watched(make)))
    monkeypatch.setattr(loader, "_PROGRESS_INTERVAL_S", 0)
    caplog.set_level("INFO")
    assert fallbacks(tiny.engine(model)) == 0
    assert len(made) > 100 and "packed 2 of 3 layers" in caplog.text


def test_another_users_file_is_not_opened(cache, model, monkeypatch, caplog):
    tiny.engine(model)
    (file,) = files(cache)
    if os.geteuid() == 0:
        os.chown(file, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert fallbacks(tiny.engine(model)) == 1 and "belongs to another user" in caplog.text


def add(folder, key, num_bytes, is_update=False):
    """Returns the claim of a finished file, which is in use until the claim's file is closed."""
    name = file_name(key, is_update)
    claim = folder.claim(name, num_bytes)
    folder.publish(claim, name)
    return claim


def keys_in(folder):
    return [file.stem.removeprefix("kvbaton-") for file in files(folder.path)]


def test_a_dead_packer_is_replaced_and_a_frozen_one_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_folder, "_FROZEN_S", 0)
    folder = CacheFolder(tmp_path)
    packers = [folder.claim(file_name(key, False), MB) for key in "ab"]
    with pytest.raises(TimeoutError, match="is frozen"):
        folder.claim(file_name("a", False), MB)
    for packer in packers:
        packer.file.write(b"half a model")
        packer.file.close()  # as the kernel does for a process that is killed
    with folder.claim(file_name("a", False), MB).file as file:
        assert not any(file.read()) and keys_in(folder) == ["a"]


def test_a_packer_whose_file_was_deleted_leaves_its_successors_alone(tmp_path):
    folder, name = CacheFolder(tmp_path), file_name("a", False)
    first = folder.claim(name, MB)
    first.path.unlink()
    second = folder.claim(name, MB)
    with first.file, second.file:
        with pytest.raises(OSError, match="was deleted"):
            folder.publish(first, name)
        folder.remove(first)
        assert files(tmp_path) == [second.path]


def test_a_packer_that_writes_nothing_still_shows_that_it_is_alive(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_folder, "_TOUCH_INTERVAL_S", 0.01)
    claim = CacheFolder(tmp_path).claim(file_name("a", False), MB)
    with claim.file, keeping_alive(claim):
        os.utime(claim.path, (0, 0))
        until(lambda: claim.path.stat().st_mtime > 0)


def test_the_limit_evicts_the_least_recently_used_and_nothing_in_use(tmp_path):
    folder = CacheFolder(tmp_path, limit_bytes=int(3.5 * MB))
    (tmp_path / "mine.weights").write_text("not the cache's")
    with add(folder, "a", MB).file:
        for age, key in enumerate("bc"):
            add(folder, key, MB).file.close()
            os.utime(tmp_path / file_name(key, False), (age, age))
        folder.claim(file_name("b", False), MB).file.close()
        add(folder, "d", MB).file.close()
        assert keys_in(folder) == ["a", "b", "d", "mine"]
        with pytest.raises(OSError, match="--weight-cache-size leaves"):
            add(folder, "e", 3 * MB)
        assert keys_in(folder) == ["a", "b", "d", "mine"]
    add(folder, "e", 3 * MB).file.close()
    assert keys_in(folder) == ["e", "mine"]


def test_without_a_limit_a_large_model_is_kept_if_the_disk_has_room(tmp_path, monkeypatch):
    folder = CacheFolder(tmp_path)
    leave_disk_space(monkeypatch, 10 * MB)
    add(folder, "a", MB).file.close()
    add(folder, "b", 8 * MB).file.close()
    assert keys_in(folder) == ["b"]


def test_a_running_engine_keeps_its_file_from_eviction(cache, model):
    running = tiny.engine(model)
    (file,) = files(cache)
    limit = 1.2 * file.stat().st_size / 1e9
    assert fallbacks(tiny.engine(model, tp_slices=2, weight_cache_size=limit)) == 1
    assert files(cache) == [file] and bits(running) == private_bits(model)


def test_updates_do_not_pile_up(cache, model, tmp_path):
    engine = tiny.engine(model)
    served = engine.runner.config.checkpoints["target"]
    for seed in (1, 2, 3):
        update = tiny.write_checkpoint(tmp_path / "update", "deepseek", seed)
        engine.update_weights(open_update(served, WeightSource(update))[0], in_place=seed == 2)
        assert sorted(file.suffix for file in files(cache)) == [".update", ".weights"]
    assert bits(engine) == private_bits(update)


def fill_up_while_writing(monkeypatch):
    append = PackedWriter._append

    def until_full(self, content):
        if self._file.tell() > 200_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return append(self, content)

    monkeypatch.setattr(PackedWriter, "_append", until_full)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda monkeypatch: leave_disk_space(monkeypatch, 1000), "the disk can spare"),
        (fill_up_while_writing, "No space left"),
        (
            lambda monkeypatch: monkeypatch.setattr(os, "access", lambda *_: False),
            "read-only",
        ),  # root may write anywhere
    ],
    ids=["full", "filling", "read-only"],
)
def test_a_disk_that_cannot_take_the_file_falls_back_visibly(cache, model, monkeypatch, caplog, spoil, reason):
    spoil(monkeypatch)
    engine = tiny.engine(model)
    assert "keeps a private copy" in caplog.text and reason in caplog.text
    assert (files(cache), fallbacks(engine)) == ([], 1)
    assert bits(engine) == private_bits(model)


def test_workers_map_one_file_and_one_that_cannot_is_counted(deploy, tmp_path):
    (tmp_path / "file").touch()
    no_cache = {"weight_cache_dir": tmp_path / "file" / "cache"}
    cluster = deploy(decode=({}, no_cache), weight_cache_dir=tmp_path / "cache", router={"open_admin_routes": True})

    def mapped(role):
        return {each.path for each in psutil.Process(role.pid).memory_maps() if str(tmp_path / "cache") in each.path}

    def check(suffix, num_fallbacks):
        (file,) = (tmp_path / "cache").glob(f"*{suffix}")
        expected = [{str(file)}, {str(file)}, set()]
        until(lambda: [mapped(role) for role in (cluster.prefill, *cluster.decodes)] == expected)
        until(lambda: cluster.metric("weight_cache_fallbacks_total") == num_fallbacks)

    check(".weights", num_fallbacks=1)
    cluster.update(tiny.save_as_a_trainer(tmp_path / "update", 1))
    check(".update", num_fallbacks=2)


@pytest.mark.parametrize("plan", [plan_workers, serve_dry_run])
def test_serve_counts_shared_weights_once(cache, model, monkeypatch, plan):
    def options(*flags):
        return OptionReader("serve").read([model, *flags])

    leave_memory(monkeypatch, 2 * EngineConfig(EngineOptions(model)).weight_bytes)  # of which it may take 80%
    plan(options("--decode-workers=2"))
    for flag in "--weight-cache-size=0", "--weight-cache-size=0.0001", "--prefill-pp-size=2":
        with pytest.raises(ValueError, match="the weights do not fit"):
            plan(options(flag))
    leave_disk_space(monkeypatch, 1000)
    with pytest.raises(ValueError, match="the weights do not fit"):
        plan(options())
