"""A host that has less disk or memory than this one."""

import shutil
from types import SimpleNamespace

import psutil


def leave_disk_space(monkeypatch, num_bytes):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=num_bytes))


def leave_memory(monkeypatch, num_bytes):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=num_bytes))
