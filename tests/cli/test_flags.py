"""Flags, from the command line and from config files."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kvbaton.cli.command_line import write_command_line
from kvbaton.cli.flag_table import GROUPS, fields_of
from kvbaton.cli.flags import OptionReader
from kvbaton.cli.settings import flag_name
from kvbaton.server.options import ServerOptions
from tests.support import ROOT


def options(command, *words):
    return OptionReader(command).read(list(words))


def test_help_is_grouped_and_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kvbaton", "serve", "--help"], capture_output=True, text=True
    )
    assert all(f"\n{group}:\n" in done.stdout for group in GROUPS["serve"])
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "transformers", "fastapi", "zmq", "asyncio"}


def test_every_flag_is_documented():
    manual = (ROOT / "docs/reference/flags.md").read_text()
    assert not [f.name for command in GROUPS for f in fields_of(command) if f"`{flag_name(f.name)}" not in manual]


@pytest.mark.parametrize(
    "content",
    [
        b"version: 1\npage-size: 8\napi-key: 007\nspeculative-algorithm: mtp\ndisable-radix-cache: true\nport: 1\n",
        b"\xef\xbb\xbfpage_size: 8\r\napi_key: '007'\r\nspeculative_algorithm: NEXTN\r\n"
        b"disable_radix_cache: Yes\r\nthreads:\r\n",
        "--page-size: 8\n--api-key: 007\nspeculative-algorithm: Eagle\ndisable-radix-cache: on\nbootstrap: a".encode(
            "utf-16"
        ),
    ],
    ids=["plain", "windows", "pasted"],
)
def test_config_files_read_alike_and_the_command_line_wins(tmp_path, content):
    (tmp_path / "a.yaml").write_bytes(content)
    expected = ServerOptions(
        page_size=8, api_key=("007",), speculative_algorithm="mtp", disable_radix_cache=True, port=2
    )
    assert options("serve", f"--config={tmp_path}/a.yaml", "--port=2") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\npage_sise: 8", "line 2: page_sise is not a flag; did you mean page-size"),
        ("page-size: 8\npage_size: 16", "line 2: page_size takes one value"),
        ("page-size: 1.5", "line 1: page-size takes a whole number from 1 to 4096, not '1.5'"),
        ("hicache-size: nan", "takes a number of at least 0"),
        ("dtype: float64", "takes one of auto, float32, bfloat16"),
        ("version: 2", "this release reads version 1"),
        ("- port", "must hold lines of"),
        ("port: [", "is not valid YAML"),
        ("peer-timeout: 3", "--peer-timeout must be above 3.5 s"),
        ("peer-timeout: 30\nwatchdog-timeout: 20", "--watchdog-timeout must be above --peer-timeout"),
        ("cluster-secret: short", "at least 16 characters"),
    ],
)
def test_a_bad_config_file_names_the_line(tmp_path, content, message):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(ValueError, match=message):
        options("serve", f"--config={tmp_path}/a.yaml")


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_parse(path):
    assert options("serve", f"--config={path}").max_running_requests > 0


def test_children_get_their_options_and_secrets_stay_off_the_command_line(monkeypatch):
    given = ServerOptions(
        bootstrap="a:1", api_key=("key", '["a,b"'), cluster_secret="s" * 16, drain_timeout=0.5, min_workers=3
    )
    arguments, environment = write_command_line("router", given)
    assert not [argument for argument in arguments if "key" in argument or "s" * 16 in argument]
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert options(*arguments) == given


@pytest.mark.parametrize(
    "value", ["\n  thinking: false\n  style: {depth: 2}", """ '{"thinking": false, "style": {"depth": 2}}'"""]
)
def test_a_file_gives_template_kwargs_as_a_mapping_or_as_json(tmp_path, value):
    (tmp_path / "a.yaml").write_text(f"default-chat-template-kwargs:{value}")
    kwargs = options("serve", f"--config={tmp_path}/a.yaml").default_chat_template_kwargs
    assert json.loads(kwargs) == {"thinking": False, "style": {"depth": 2}}


@pytest.mark.parametrize("value", ["thinking=false", "[1]", "null"])
def test_template_kwargs_must_be_a_json_object(value):
    with pytest.raises(ValueError, match="--default-chat-template-kwargs takes a JSON object"):
        options("serve", "--default-chat-template-kwargs", value)


@pytest.mark.parametrize(
    ("line", "file", "variable"),
    [
        ("--api-key k1 --api-key=k2 a/b", "", ""),
        ("a/b --api-key k1 k2", "", ""),
        ("--api-key k1 k2 --model a/b", "", ""),
        ("a/b", "api-key: [k1, k2]", ""),
        ("a/b", "api-key: k1\napi_key: k2", ""),
        ("a/b", "api-key: overridden", '["k1", "k2"]'),
    ],
)
def test_every_source_can_give_several_api_keys(tmp_path, monkeypatch, line, file, variable):
    (tmp_path / "a.yaml").write_text(file)
    monkeypatch.setenv("KVBATON_API_KEY", variable)
    assert options("serve", *line.split(), f"--config={tmp_path}/a.yaml") == ServerOptions("a/b", api_key=("k1", "k2"))


@pytest.mark.parametrize("words", [["--api-key"], ["--api-key="], ["--api-key=[]"], ["--api-key", '["k1", ""]']])
def test_a_missing_key_never_leaves_the_api_open(words):
    with pytest.raises(ValueError, match="--api-key"):
        options("serve", *words)


def test_no_repeated_flag_is_lost_in_silence(tmp_path):
    (tmp_path / "a.yaml").write_text("page-size: 8\nport: 1")
    (tmp_path / "b.yaml").write_text("port: 2")
    line = "--allowed-origins http://a --tp 2 --allowed-origins http://b --tp-size 4 --threads 1 --threads 1"
    reader = OptionReader("serve")
    found = reader.read([f"--config={tmp_path}/a.yaml", f"--config={tmp_path}/b.yaml", *line.split()])
    assert found == ServerOptions(page_size=8, port=2, tp_size=4, threads=1, allowed_origins=("http://a", "http://b"))
    assert reader.overridden == ["--tp-size is given twice, and 4 replaces 2"]
    with pytest.raises(ValueError, match=r"^--admin-api-key takes one value, and is given twice$"):
        options("serve", "--admin-api-key=k1", "--admin-api-key=k2")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--disable-radix-cache a/b", {"disable_radix_cache": True}),
        ("--disable-radix-cache --disable_radix_cache=False a/b", {}),
        ("--enable-prefix-caching=no a/b", {"disable_radix_cache": True}),
        ("--api-key k1 a/b", {"api_key": ("k1",)}),
        ("a/b --api-key=k1 k2", {"api_key": ("k1", "k2")}),
        ("-tp=2 --Page_Size 8 -cc.mode 3 a/b", {"tp_size": 2, "page_size": 8}),
        ("--max-model-len -1 a/b --weight-version=--a=b", {"weight_version": "--a=b"}),
    ],
)
def test_spellings_that_plain_argparse_would_misread(line, expected):
    assert options("serve", *line.split()) == ServerOptions("a/b", **expected)


def test_keywords_are_python_values_under_our_names_or_vllms(monkeypatch):
    monkeypatch.setenv("KVBATON_CLUSTER_SECRET", "short")
    keywords = {
        "model": Path("a/b"),
        "block_size": np.int64(8),
        "gpu_memory_utilization": 1,
        "max_model_len": -1,
        "enable_prefix_caching": False,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
        "default_chat_template_kwargs": {"thinking": False},
        "threads": None,
    }
    line = """a/b --page-size 8 --mem-fraction-static 1 --disable-radix-cache
        --speculative-algorithm mtp --speculative-num-steps 2 --default-chat-template-kwargs"""
    found = OptionReader("serve").read_keywords(keywords)
    monkeypatch.delenv("KVBATON_CLUSTER_SECRET")
    assert found == options("serve", *line.split(), '{"thinking": false}')
    assert type(found.page_size) is int


@pytest.mark.parametrize("value", [8.5, True, [8], 0])
def test_a_keyword_of_the_wrong_type_or_size_is_refused(value):
    with pytest.raises(ValueError, match="--page-size takes a whole number from 1 to 4096"):
        OptionReader("serve").read_keywords({"page_size": value})
