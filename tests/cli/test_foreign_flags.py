"""Command lines and config files that were written for vLLM or SGLang."""

import re
import shlex

import pytest

from kvbaton.cli import foreign_flags
from kvbaton.cli.flag_table import GROUPS, fields_of
from kvbaton.cli.flags import OptionReader
from kvbaton.cli.settings import flag_name
from kvbaton.server.options import ServerOptions
from tests.support import ROOT
from tests.support.deploy import run_kvbaton

OURS = {field.name for command in GROUPS for field in fields_of(command)}


def read(line, command="serve"):
    reader = OptionReader(command)
    return reader.read(shlex.split(line)), reader.ignored


def problems(line, command="serve"):
    with pytest.raises(ValueError) as refused:
        read(line, command)
    return getattr(refused.value, "__notes__", [str(refused.value)])


def test_a_vllm_command_line():
    options, ignored = read(
        """zai-org/GLM-5-FP8 -tp 8 --max_model_len 128K --max-num-seqs=32 --max-num-batched-tokens 8k --block-size 64
        --gpu-memory-utilization 0.85 --kv-cache-dtype fp8 --trust-remote-code --no-enable-prefix-caching -pp 1
        --speculative-config.method mtp --speculative-config.num_speculative_tokens 1 --tool-call-parser glm47
        --reasoning-parser glm45 --enable-auto-tool-choice --generation-config auto --compilation-config.mode 3"""
    )
    assert options == ServerOptions(
        model_path="zai-org/GLM-5-FP8",
        tp_size=8,
        context_length=131072,
        max_running_requests=32,
        chunked_prefill_size=8000,
        page_size=64,
        mem_fraction_static=0.85,
        kv_cache_dtype="fp8_e4m3",
        disable_radix_cache=True,
        speculative_algorithm="mtp",
        speculative_num_steps="1",
        tool_call_parser="glm",
        sampling_defaults="model",
    )
    expected = "--trust-remote-code --reasoning-parser --enable-auto-tool-choice --compilation-config.mode"
    assert ignored == expected.split()


def test_an_sglang_command_line():
    options, ignored = read(
        """--model a/b --tp 8 --ep 8 --dp 1 --mem-frac 0.8 --speculative-algorithm EAGLE --speculative-num-steps 3
        --speculative-eagle-topk 1 --speculative-num-draft-tokens 4 --kv-cache-dtype bf16 --enable-metrics"""
    )
    speculation = {"speculative_algorithm": "mtp", "speculative_num_steps": "3"}
    assert options == ServerOptions("a/b", tp_size=8, mem_fraction_static=0.8, kv_cache_dtype="bfloat16", **speculation)
    assert len(ignored) == 4


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("deepseek_v3", "deepseekv3"),
        ("deepseek_v31", "deepseekv31"),
        ("deepseek_v32", "deepseekv32"),
        ("deepseek_v4", "deepseekv4"),
        ("glm45", "glm"),
        ("qwen", "hermes"),
    ],
)
def test_their_names_for_tool_call_formats(theirs, ours):
    assert read(f"--tool-call-parser {theirs}")[0].tool_call_parser == ours


@pytest.mark.parametrize(
    "speculation",
    [
        'speculative-config: {"method": "deepseek_mtp", "num_speculative_tokens": 2}',
        """speculative-config: '{"method": "mtp", "num_speculative_tokens": 2}'""",
        "speculative_config:\n  method: mtp\n  num-speculative-tokens: 2",
    ],
    ids=["flow", "text", "block"],
)
def test_their_config_files(tmp_path, speculation):
    lines = "model: a/b\ntensor-parallel-size: 2\nenable-metrics: true\nenable-prefix-caching: False\nmax-model-len: -1"
    (tmp_path / "a.yaml").write_text(f"{lines}\n{speculation}")
    options, ignored = read(f"--config {tmp_path}/a.yaml c/d")
    speculation = {"speculative_algorithm": "mtp", "speculative_num_steps": "2"}
    assert options == ServerOptions("c/d", tp_size=2, disable_radix_cache=True, **speculation)
    assert ignored == ["--enable-metrics", "--max-model-len"]
    assert not read(f"--config {tmp_path}/a.yaml --enable-prefix-caching")[0].disable_radix_cache


@pytest.mark.parametrize("line", ["a/b --port 1", "--port 1 a/b", "--trust-remote-code a/b --port 1"])
def test_the_model_may_stand_alone_anywhere(line):
    assert read(line)[0] == ServerOptions("a/b", port=1)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("a/b --served-model-name x y", "'y' follows no flag that takes it"),
        ("--model a/b c/d", "'c/d' follows no flag that takes it"),
        ("--lora-modules a=b c=d", "--lora-modules is not supported; merge the adapter"),
        ("-q fp8", "-q fp8 is not supported; leave it out"),
        ("--dtype half", "--dtype takes one of auto, float32, bfloat16, not 'half'"),
        ("--tp", "--tp: expected one argument"),
        ("--max-model-len 1.5K", "--max-model-len takes a whole number"),
        ("--generation-config ./folder", "--generation-config takes one of auto, vllm"),
        ("--speculative-config [1]", "--speculative-config takes a JSON object"),
        ("""--speculative-config '{"method": "eagle3"}'""", "--speculative-config.method takes one of auto, dspark"),
        ("--disaggregation-mode prefill", "--disaggregation-mode is for `kvbaton worker`, not `kvbaton serve`"),
        ("--config /no/such.yaml", "/no/such.yaml"),
    ],
)
def test_a_refusal_names_the_flag_as_it_was_typed(line, problem):
    (found,) = problems(line)
    assert problem in found


def test_all_problems_come_at_once_from_the_file_and_the_command_line(tmp_path):
    (tmp_path / "a.yaml").write_text("tp: 2\ntensor-parallel-size: 4\ntokenizer-revision: main\n")
    done = run_kvbaton("worker", f"--config={tmp_path}/a.yaml", "--page-sise", "8", "--dtype=half", "--bootstrap=a:1")
    first, *lines = done.stderr.splitlines()
    assert (done.returncode, first) == (2, "kvbaton: the flags have 5 problems:")
    expected = [
        "line 2: tensor-parallel-size",
        "line 3: tokenizer-revision",
        "mean --page-size?",
        "--dtype",
        "-mode is required",
    ]
    assert all(words in line for words, line in zip(expected, lines, strict=True))


def test_ignored_flags_get_one_log_line():
    model = str(ROOT / "benchmarks" / "v32-slice")
    done = run_kvbaton("worker", model, "--dry-run", "--tp", "2", "--trust-remote-code", "--reasoning-parser", "glm45")
    (line,) = done.stderr.splitlines()
    assert line.endswith("ignoring flags that kvbaton does not need: --trust-remote-code, --reasoning-parser")
    assert re.match(r"ranks +2 ", done.stdout)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--pagesize", "--page-size"),
        ("--tensor-paralel-size", "--tensor-parallel-size"),
        ("--max-model-lne", None),
        ("--hots", "--host"),
        ("--trust-remote-codes", "--trust-remote-code"),
        ("--post", None),
    ],
)
def test_a_slip_of_the_finger_gets_a_hint_if_it_can_mean_only_one_flag(typed, meant):
    assert problems(f"{typed} 1") == [f"{typed} is not a flag" + (f"; did you mean {meant}?" if meant else "")]


def test_origins_are_a_list_in_either_spelling_and_must_have_a_scheme():
    for line in (
        "--allowed-origins http://a:1 'http://[::1]'",
        """--allowed-origins '["http://a:1", "http://[::1]"]'""",
    ):
        assert read(line)[0].allowed_origins == ("http://a:1", "http://[::1]")
    assert len(problems("--allowed-origins '*' localhost:3000 https://a.example/chat 'https://*.example'")) == 3


def test_no_hint_leads_to_a_flag_that_does_something_else():
    """Flags of theirs that we do not know, and opposites of ours. Each looks like one that we have."""
    lookalikes = """cp-size dcp-size attn-cp-size moe-dp-size moe-dense-tp-size prefill-cp-size
        enable-radix-cache disable-chunked-prefix-cache max-num-partial-prefills max-total-num-tokens mamba-ssm-dtype
        mamba-block-size soft-watchdog-timeout admin-key nccl-port data-parallel-rank completion-template
        hf-chat-template-name speculative-draft-load-format quantization-param-path tool-parser-plugin model-impl
        decode-context-parallel-size prefill-max-requests allowed-methods disable-metrics code-revision max-workers"""
    for name in lookalikes.split():
        assert problems(f"--{name} 1") == [f"--{name} is not a flag"]


def test_the_tables_name_only_flags_that_exist_and_hide_none_of_ours():
    tables = [foreign_flags.ALIASES, foreign_flags.TRANSLATED, foreign_flags.IGNORED, foreign_flags.REFUSED, OURS]
    assert len(set().union(*tables)) == sum(map(len, tables))
    advised = re.findall(r"--[\w-]+", " ".join(foreign_flags.REFUSED.values()))
    targets = [*foreign_flags.ALIASES.values(), *(ours for ours, _ in foreign_flags.TRANSLATED.values())]
    assert {*advised, *map(flag_name, targets)} <= set(map(flag_name, OURS))


def test_the_manual_names_only_flags_that_are_known():
    known = OURS.union(foreign_flags.ALIASES, foreign_flags.TRANSLATED, foreign_flags.IGNORED, foreign_flags.REFUSED)
    named = set(re.findall(r"(?<![\w-])--[a-z][\w-]+", (ROOT / "docs/getting-started/migrating.md").read_text()))
    assert named - set(map(flag_name, known)) == {"--config", "--speculative-config"}
