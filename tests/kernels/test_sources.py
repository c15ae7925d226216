"""An edit changes the key of every kernel that it can affect, and of no other."""

from kvbaton.kernels.cpu import sources
from kvbaton.kernels.cpu.sources import Sources

FILES = {
    "__init__": "",
    "kernel": "import numpy\nfrom kvbaton.parts import (\n    direct,\n)\ndef emit():\n    import kvbaton.late\n",
    "parts/__init__": "from .constants import WIDTH\n",
    "parts/direct": "from . import WIDTH\n",
    "parts/constants": "WIDTH = 1\n",
    "late": "import kvbaton.kernel\n",
    "unrelated": "import kvbaton.kernel\n",
}


def test_a_key_covers_just_what_a_module_imports(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_ROOT", tmp_path)
    monkeypatch.setattr(sources, "_file_of", sources._file_of.__wrapped__)
    paths = {name: tmp_path / "kvbaton" / f"{name}.py" for name in FILES}
    paths["parts/direct"].parent.mkdir(parents=True)
    for name, text in FILES.items():
        paths[name].write_text(text)

    def key(reader):
        return reader.digest(reader.closure(["kvbaton.kernel"]))

    changes_the_key = set()
    for name, path in paths.items():
        running = Sources()
        before = key(running)
        path.write_text(FILES[name] + "EDITED = True\n")
        assert key(running) == before
        if key(Sources()) != before:
            changes_the_key.add(name)
    assert changes_the_key == set(FILES) - {"__init__", "unrelated"}
