"""The shared store: its stored format, its size limit, and real workers on a folder and on a real Redis."""

import errno
import os
import signal
import stat
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.transport.storage.stores import FolderStore, decode_object, encode_object
from tests.support import tiny
from tests.support.deploy import body, until
from tests.support.edits import EDITS, edited
from tests.support.redis_server import redis_server

KEY = bytes(range(20))


def test_format_1_is_as_it_was_released(tmp_path):
    stored = bytes.fromhex("6b766261746f6e00010000000000000004000000000000007fcf704fa2acf9e870616765")
    assert encode_object(KEY, b"page") == stored
    (tmp_path / "v1" / "00").mkdir(parents=True)
    (tmp_path / "v1" / "00" / KEY.hex()).write_bytes(stored)
    assert decode_object(KEY, FolderStore(tmp_path, 1000).get(KEY), 4) == b"page"


def test_any_cut_or_changed_byte_is_a_miss():
    stored = bytes(encode_object(KEY, b"some page"))
    assert not any(decode_object(KEY, stored[:n], 9) for n in range(len(stored)))
    changed = [stored[:n] + bytes([stored[n] ^ 1]) + stored[n + 1 :] for n in range(len(stored)) if not 12 <= n < 16]
    assert not any(decode_object(KEY, value, 9) for value in changed)
    assert decode_object(KEY[::-1], stored, 9) is None


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.binary(min_size=1, max_size=64), EDITS)
def test_a_damaged_object_is_its_page_or_a_miss(page, edits):
    assert decode_object(KEY, edited(bytes(encode_object(KEY, page)), edits), len(page)) in (None, page)


def test_a_folder_stays_within_its_limit_and_keeps_what_is_used(tmp_path):
    writers, keys = [FolderStore(tmp_path, 64_000) for _ in range(3)], [bytes([n]) * 20 for n in range(250)]
    (tmp_path / "v1" / "00").mkdir()
    (tmp_path / "v1" / "00" / "notes.txt").write_text("not ours")
    for n, key in enumerate(keys):
        writers[n % 3].put(key, bytes(1000))
        assert writers[0].get(keys[0])
        assert sum(path.stat().st_size for path in tmp_path.glob("v1/*/*")) <= 64_000
    assert writers[0].get(keys[-1])
    assert writers[0].get(keys[1]) is None
    assert (tmp_path / "v1" / "00" / "notes.txt").exists()


def test_a_write_is_invisible_until_whole_and_a_cut_one_leaves_nothing(tmp_path, monkeypatch):
    store, write = FolderStore(tmp_path, 64_000), Path.write_bytes

    def half(path, value):
        write(path, value[:500])
        assert store.get(KEY) is None
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(OSError, match="No space"):
        store.put(KEY, bytes(1000))
    assert not list(tmp_path.glob("v1/*/*"))


@pytest.fixture
def open_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


def modes(*paths):
    return [stat.S_IMODE(path.stat().st_mode) for path in paths]


def test_a_folder_that_we_create_is_private(tmp_path, open_umask):
    folder = tmp_path / "store"
    FolderStore(folder, 64_000).put(KEY, b"page")
    assert modes(folder, *sorted(folder.rglob("*"))) == [0o700, 0o700, 0o700, 0o600]


def test_a_folder_that_its_owner_has_opened_is_shared_with_the_group_alone(tmp_path, open_umask):
    (tmp_path / "v1").mkdir(0o775)
    FolderStore(tmp_path, 64_000).put(KEY, b"page")
    assert modes(*sorted(tmp_path.rglob("*"))) == [0o775, 0o770, 0o660]


@pytest.fixture
def server(tmp_path):
    with redis_server(tmp_path) as process:
        yield process


def stored(cluster, request):
    """Send a request, and wait until its pages are in the store."""
    pages = (len(request["prompt"]) + request["max_tokens"] - 1) // 8
    wanted = cluster.metric("store_writes_total") + pages
    cluster.complete(request)
    until(lambda: cluster.metric("store_writes_total") >= wanted)


def restart(cluster, *workers):
    for worker in workers:
        worker.kill()
        worker.start()
    cluster.wait_for(*workers)
    until(lambda: len(cluster.workers()) == len(cluster.prefills + cluster.decodes))


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_folder_outlives_its_workers_and_bad_objects_are_counted_misses(deploy, reference, tmp_path):
    cluster, files = deploy(hicache_storage=tmp_path), {}
    for salt in ("whole", "cut", "corrupt", "foreign", "blanked"):
        cluster.prefill.set(blank_in_store="target.3.latent" if salt == "blanked" else None)
        stored(cluster, body(43, 1, cache_salt=salt))
        files[salt] = sorted(set(tmp_path.glob("v1/*/*")).difference(*files.values()))
    files["cut"][0].write_bytes(files["cut"][0].read_bytes()[:-1])
    files["corrupt"][0].write_bytes(files["corrupt"][0].read_bytes()[:-4] + b"oops")
    files["foreign"][0].write_bytes(files["whole"][0].read_bytes())
    cluster.prefill.set()
    restart(cluster, cluster.prefill, cluster.decode)

    whole, stranger = reference.check(cluster, [body(43, cache_salt="whole"), body(43, cache_salt="another tenant")])
    assert (cached(whole), whole["stats"]["transferred_tokens"], cached(stranger)) == (40, 2, 0)
    assert cluster.metric("store_rejected_total") == 0
    damaged = reference.check(cluster, [body(43, cache_salt=salt) for salt in ("cut", "corrupt", "foreign")])
    assert all(cached(reply) < 40 for reply in damaged)
    assert cluster.metric("store_rejected_total", "decode") == 3
    blanked = [body(43, cache_salt="blanked")]  # so this test would notice a store hit without the MTP layer
    assert "drafts or pages" in reference.differences(cluster, blanked, cluster.together(blanked))


def test_a_prompt_in_the_host_tier_then_only_in_the_store(deploy, reference, tmp_path):
    cluster = deploy(prefill=(), max_total_tokens=96, hicache_size=0.0002, hicache_storage=tmp_path)  # about 35 pages
    stored(cluster, body(41, 1))
    for floods, tier in ((2, "host"), (9, "store")):
        for n in range(floods):
            cluster.complete(body(tiny.prompt(89, (tier, n)), 1))
        (reply,) = reference.check(cluster, [body(41)])
        assert (cached(reply), cluster.metric(f"{tier}_hits_total")) == (40, 5)


def test_a_slow_or_full_store_stalls_nothing(deploy, reference, tmp_path):
    cluster = deploy(prefill=(), hicache_storage=tmp_path)
    cluster.decode.set(hold_store=True)
    reference.check(cluster, [body(40 + n, 40) for n in range(8)])
    assert (cluster.metric("store_misses_total"), cluster.metric("store_writes_total")) == (8, 0)
    cluster.decode.set(full_store=True)
    reference.check(cluster, [body(60)])
    until(lambda: cluster.metric("store_errors_total"))
    assert "No space left" in cluster.decode.log()


def test_redis_is_shared_and_may_freeze_or_die(deploy, reference, server):
    first, second = deploy(hicache_storage=server.url), deploy(prefill=(), hicache_storage=server.url)
    stored(first, body(43, 1, cache_salt="corrupt"))
    server.client.append(server.client.keys()[0], b"!")
    stored(first, body(43, 1))
    whole, corrupt = reference.check(second, [body(43), body(43, cache_salt="corrupt")])
    assert (cached(whole), second.metric("store_rejected_total")) == (40, 1)
    assert cached(corrupt) < 40
    server.send_signal(signal.SIGSTOP)
    reference.check(first, [body(50)])
    server.kill()
    reference.check(first, [body(51)])
    until(lambda: first.metric("store_errors_total"))
