"""A Hugging Face hub on loopback, with as much of its HTTP API as the real client needs to download a model."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Hub:
    def __init__(self):
        self.url = ""
        self.downloads = []  # the names of the files that it has sent
        self.peeks = []  # the names of those whose start was asked for
        self.after_download = lambda name: None
        self._commits = {}  # the files of each, by repository and revision

    def push(self, repository, folder, branch="main"):
        """Makes a commit of the folder, moves the branch to it, and returns its hash."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self._commits[repository, commit] = self._commits[repository, branch] = commit, files
        return commit

    @property
    def weight_downloads(self):
        return [name for name in self.downloads if name.endswith((".safetensors", ".gguf"))]

    def answer(self, method, path, byte_range=None):
        """Returns a status, headers and a body."""
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        if not route or (route[1], route[3]) not in self._commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        repository, kind, revision, name = route.groups()
        commit, files = self._commits[repository, revision]
        if kind == "revision":
            listing = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(listing).encode()
        if kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if byte_range:
            self.peeks.append(name)
            first, last = map(int, re.findall(r"\d+", byte_range))
            return 206, {}, files[name][first : last + 1]
        if method == "GET":
            self.downloads.append(name)
            self.after_download(name)
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_oid(files[name])}"'}, files[name]


def _oid(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def mock_hub(cache, monkeypatch):
    """Points the client at a new hub and an empty cache, in this process and in those that it starts."""
    from huggingface_hub import constants

    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, unquote(urlsplit(self.path).path), self.headers["Range"])
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):  # a client hangs up once it has a GGUF file's header
                self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        try:
            yield hub
        finally:
            server.shutdown()
