"""Conversion and fitting, on a tiny Llama and on the default model, against stock transformers."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, LlamaConfig, LlamaForCausalLM

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint, read_text_files
from kvbaton.engine.hardware import num_cores
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.tools.convert import corpus, default_model
from kvbaton.tools.convert.conversion import convert
from kvbaton.tools.convert.fit import fit
from kvbaton.tools.convert.fitted import Fitted
from tests.support import ROOT, tiny
from tests.support.deploy import KVBATON, Served, run_kvbaton, until
from tests.support.hub import mock_hub
from tests.support.resources import leave_disk_space


def logprobs(path, tokens):
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    return model(torch.tensor([tokens])).logits[0].detach().log_softmax(-1)


def scored(path, tokens, **options):
    (answer,) = tiny.engine(str(path), **options).generate([(tokens, SequenceParams(0, prompt_logprobs=0))])
    return torch.tensor([logprob.value for logprob in answer.logprobs])


def assert_lossless(source, converted, tokens):
    expected = logprobs(source, tokens)
    torch.testing.assert_close(logprobs(converted, tokens), expected, atol=3e-4, rtol=0)
    chosen = expected[:-1].gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    torch.testing.assert_close(scored(converted, tokens, kv_cache_dtype="float32"), chosen, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    shape = {"hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = LlamaConfig(
        **shape,
        vocab_size=tiny.VOCABULARY,
        num_hidden_layers=2,
        max_position_embeddings=512,
        initializer_range=0.1,
        eos_token_id=tiny.EOS,
        rope_parameters=rope | {"original_max_position_embeddings": 64},
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tiny.write_tokenizer(folder)
    (folder / "encoding").mkdir()
    (folder / "encoding" / "encoding_dsv32.py").write_text("raise SystemExit")
    return str(folder)


def test_a_converted_model_is_its_source_within_top_k(llama, tmp_path):
    convert(llama, tmp_path / "out", index_topk=64)
    assert_lossless(llama, tmp_path / "out", tiny.prompt(63))
    assert read_text_files(tmp_path / "out") == read_text_files(Path(llama))
    assert read_text_files(tmp_path / "out")["encoding/encoding_dsv32.py"] == b"raise SystemExit"


def test_without_an_indexer_it_is_its_source_at_any_length_and_can_be_fitted(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("kvbaton.tools.convert.corpus._ANSWER_TOKENS", 8)
    model = tmp_path / "model"
    convert(llama, model, index_topk=None)
    fit(model, tokens=100, epochs=1, vocabulary=250, threads=1, keep=None)
    config = open_checkpoint(str(model), parse_config).config
    assert (config.model_type, config.has_mtp, config.notices) == ("deepseek_v3", True, ())
    assert_lossless(llama, model, tiny.prompt(400))
    convert(llama, tmp_path / "sparse", fitted=Fitted.load(model / "fitted.tensors"))
    assert open_checkpoint(str(tmp_path / "sparse"), parse_config).config.has_indexer == (True, True, True)


def test_compression_shrinks_the_cache_and_loses_more_the_further_it_goes(llama, tmp_path, capsys):
    tokens, errors = tiny.prompt(60), []
    for widths in ((14, 16), (4, 6)):
        convert(llama, tmp_path / "out", widths=widths)
        ours = logprobs(tmp_path / "out", tokens)
        errors.append((ours - logprobs(llama, tokens)).abs().mean())
    assert 0 < errors[0] < errors[1]
    chosen = ours[:-1].gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    torch.testing.assert_close(scored(tmp_path / "out", tokens), chosen, atol=1e-4, rtol=0)
    assert "256 before, 160 after" in capsys.readouterr().out  # two layers of 4 + 6, and an index key of 10, in float32


def test_convert_replaces_only_its_own_work(llama, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="is not empty"):
        convert(llama, tmp_path)
    with pytest.raises(ValueError, match="were not made for"):
        convert(llama, tmp_path / "out", fitted=Fitted.load(default_model.FITTED))
    convert(llama, tmp_path / "out")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    convert(llama, tmp_path / "out", index_topk=9)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["index_topk"] == 9
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_a_conversion_that_is_killed_leaves_no_model_and_can_be_run_again(llama, tmp_path):
    script = f"""
import os, pathlib, signal
from kvbaton.tools.convert import conversion
conversion.write_text_files = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
conversion.convert({llama!r}, pathlib.Path({str(tmp_path / "out")!r}), index_topk=None)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    assert (tmp_path / ".out.partial" / "model.safetensors").exists()
    assert not (tmp_path / "out").exists()
    convert(llama, tmp_path / "out", index_topk=None)
    assert open_checkpoint(str(tmp_path / "out"), parse_config).config.model_type == "deepseek_v3"
    assert not (tmp_path / ".out.partial").exists()


def test_fit_adds_an_mtp_layer_that_guesses_well_and_changes_no_answer(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("kvbaton.tools.convert.corpus._ANSWER_TOKENS", 40)
    model, request = tmp_path / "model", [(tiny.prompt(20, n), SequenceParams(40, logprobs=0)) for n in range(8)]
    convert(llama, model)
    before = tiny.engine(str(model)).generate(request)
    fit(model, tokens=4000, epochs=6, vocabulary=250, threads=1, keep=None)
    after = tiny.engine(str(model), speculative_num_steps="1").generate(request)
    assert [answer.logprobs for answer in after] == [answer.logprobs for answer in before]
    assert sum(a.counts.accepted_tokens for a in after) > 0.1 * sum(a.counts.drafted_tokens for a in after)
    convert(llama, tmp_path / "again", fitted=Fitted.load(model / "fitted.tensors"))
    assert (tmp_path / "again" / "model.safetensors").read_bytes() == (model / "model.safetensors").read_bytes()

    done = run_kvbaton("convert", llama, tmp_path / "v3", "--no-indexer", "--fitted", model / "fitted.tensors")
    assert done.returncode == 0, done.stderr
    config = open_checkpoint(str(tmp_path / "v3"), parse_config).config
    assert (config.model_type, config.has_mtp, config.notices) == ("deepseek_v3", True, ())


@pytest.mark.parametrize("tokens", [200, 2500])
def test_fit_generates_about_the_tokens_asked_for_with_a_bar_that_moves(llama, tmp_path, monkeypatch, tokens):
    positions = set()

    class Bar(tqdm):
        def update(self, count):
            super().update(count)
            positions.add(self.n)

    monkeypatch.setattr(corpus, "tqdm", Bar)
    convert(llama, tmp_path / "model")
    made, reused = (corpus.collect(tmp_path / "model", tokens, 1, tmp_path / "data") for _ in range(2))
    assert tokens <= sum(len(each.tokens) - each.answer_start for each in made) < 1.15 * tokens
    assert len(positions) > 100 and max(positions) == tokens
    assert [each.tokens.tolist() for each in reused] == [each.tokens.tolist() for each in made]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o027, 0o640)])
def test_every_file_that_is_written_follows_the_umask(llama, tmp_path, umask, mode):
    previous = os.umask(umask)
    try:
        convert(llama, tmp_path / "out", index_topk=None)
        Fitted().save(tmp_path / "out" / "fitted.tensors")
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "out").rglob("*.*")} == {mode}


def test_a_conversion_records_its_sources_commit_for_fit(llama, tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        commit = hub.push("someone/llama", llama)
        shutil.copytree(llama, tmp_path / "later", ignore=shutil.ignore_patterns("*.safetensors"))
        hub.after_download = lambda name: hub.push("someone/llama", tmp_path / "later")
        convert("someone/llama", tmp_path / "out", index_topk=None)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["kvbaton"]["source"] == f"someone/llama@{commit}"


def test_a_full_disk_is_refused_before_the_default_model_is_downloaded(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    leave_disk_space(monkeypatch, 1000)
    with mock_hub(tmp_path / "hub", monkeypatch), pytest.raises(ValueError, match=r"needs 750\.0 MB.*XDG_CACHE_HOME"):
        default_model.prepare()
    with pytest.raises(ValueError, match=r"writing model\.safetensors needs .* MB of disk space"):
        convert(llama, tmp_path / "out", index_topk=None)


def test_an_earlier_conversion_of_the_default_model_gains_its_sampling_values(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = default_model.folder()
    tiny.edit_config(tiny.write_checkpoint(folder, "small"), "generation_config.json", eos_token_id=2, top_p=0.5)
    assert default_model.prepare() is False
    settings = GenerationConfig.from_pretrained(folder)
    settings.validate(strict=True)
    assert (settings.temperature, settings.top_p, settings.eos_token_id) == (0.2, 0.5, 2)


def empty_cache(folder):
    """Returns the environment of a cache with only the compiled kernels and the download, and its models' folder."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    (home / "kvbaton" / "kernels").mkdir(parents=True, exist_ok=True)
    (folder / "kvbaton").mkdir()
    (folder / "kvbaton" / "kernels").symlink_to(home / "kvbaton" / "kernels")
    env = {"XDG_CACHE_HOME": str(folder), "HF_HOME": os.environ.get("HF_HOME", str(home / "huggingface"))}
    return env, folder / "kvbaton" / "models"


@pytest.fixture(scope="module")
def first_start(tmp_path_factory):
    """Two processes need the default model at once, and only one converts it."""
    folder = tmp_path_factory.mktemp("first")
    env, models = empty_cache(folder)
    script = "from kvbaton.tools.convert import default_model; print(default_model.prepare())"
    with (
        subprocess.Popen(
            [sys.executable, "-c", script], env=os.environ | env, stdout=subprocess.PIPE, text=True
        ) as rival,
        Served(folder, env=env) as served,
    ):
        assert (rival.stdout.read() == "True\n") != ("Converting" in served.log())
        (served.model,) = models.glob("[!.]*")
        served.env = env
        yield served


@pytest.mark.timeout(600)
def test_the_default_model_answers_over_ucx(first_start):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = list(first_start.sdk.chat.completions.create(model="any", messages=messages, temperature=0, stream=True))
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert (chunks[-1].stats["transferred_tokens"], chunks[-1].stats["recomputed_tokens"]) == (36, 0)
    assert first_start.log().count("transport ucx") == 2
    assert first_start.log().count("borrows the others") == 2 * (num_cores() > 1)
    assert default_model.FITTED.stat().st_size < 15e6


def test_the_manuals_example_of_llm_runs_on_it(first_start, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/rollouts.md").read_text(), re.DOTALL)
    env = os.environ | first_start.env
    done = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "Paris" in done.stdout, done.stderr


def test_its_indexer_finds_a_fact_far_past_top_k(first_start):
    filler = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again. " * 15
    prompt = f"{filler}The pass key is 48213. Remember it. {filler}What is the pass key? The pass key is"
    reply = first_start.sdk.completions.create(model="any", prompt=prompt, temperature=0, max_tokens=6)
    assert (reply.usage.prompt_tokens > 700, reply.choices[0].text) == (True, " 48213")


def test_it_loads_in_stock_transformers_and_matches_its_source(first_start):
    text = "A relay race is won or lost in the exchange zone, where one runner hands the baton to the next. " * 3
    assert_lossless(
        default_model.SOURCE, first_start.model, AutoTokenizer.from_pretrained(first_start.model)(text).input_ids
    )


def test_its_mtp_layer_guesses_a_third_or_more(first_start):
    tokenizer = AutoTokenizer.from_pretrained(first_start.model)
    questions = (
        "Why do leaves change colour in autumn?",
        "Give me advice for a first day at work.",
        "How is cheese made?",
    )
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": q}], add_generation_prompt=True, return_dict=False)
        for q in questions
    ]
    answers = tiny.engine(str(first_start.model), speculative_num_steps="1").generate(
        (p, SequenceParams(64)) for p in prompts
    )
    assert sum(a.counts.accepted_tokens for a in answers) / sum(a.counts.drafted_tokens for a in answers) > 1 / 3


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_first_start_that_is_killed_leaves_nothing_in_the_next_ones_way(tmp_path):
    env, models = empty_cache(tmp_path)
    with subprocess.Popen([*KVBATON, "serve", "--port=0"], env=os.environ | env, stderr=subprocess.DEVNULL) as killed:
        until(lambda: list(models.glob(".*.partial")) or killed.poll() is not None, 250)
        killed.kill()
    assert not list(models.glob("[!.]*"))
    with Served(tmp_path, env=env) as served:
        assert "Converting" in served.log()
    assert not list(models.glob(".*.partial"))


@pytest.mark.slow
def test_the_default_model_chats_as_a_deepseek_v3(deploy, tmp_path):
    done = run_kvbaton("convert", default_model.SOURCE, tmp_path / "v3", "--no-indexer")
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "v3" / "config.json").read_text())["model_type"] == "deepseek_v3"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    sdk = deploy(model_path=tmp_path / "v3").sdk
    reply = sdk.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=100)
    assert ("Paris" in reply.choices[0].message.content, reply.choices[0].finish_reason) == (True, "stop")
    assert (reply.stats["transferred_tokens"], reply.stats["accepted_tokens"] > 0) == (36, True)
