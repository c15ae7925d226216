"""Runs other projects' clients and gateways, unmodified, against `kvbaton serve`."""

import argparse
import json
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.gateways import check_chats, check_load, running_gateway
from benchmarks.neighbours import metric
from benchmarks.servers import serve, show
from kvbaton.tools.clients.bench import Workload, run_load
from kvbaton.tools.clients.client import Client
from kvbaton.tools.convert import default_model

MODEL = default_model.SOURCE
# With a float32 cache, the comparison with transformers is of the arithmetic and not of the rounding.
_FLAGS = ("--kv-cache-dtype=float32", "--max-total-tokens=8192")
# A model-written task. The first choice is the right one.
QUESTIONS = {
    "The capital of France is": ["Paris", "a large dog", "Madrid"],
    "When water freezes it turns into": ["ice", "steam", "sand and gravel"],
    "Bees make": ["honey", "milk", "paper clips"],
    "Two plus two equals": ["four", "nine", "twenty-two"],
}
TASK = """task: local
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: 0
metric_list: [{metric: acc}]
"""


def run(folder: Path, tool: str, arguments: str) -> None:
    done = subprocess.run([tool, *arguments.split()], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{tool} failed:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}")


def lm_eval(folder: Path, url: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    lines = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS.items()]
    (folder / "questions.jsonl").write_text("\n".join(lines))
    (folder / "local.yaml").write_text(TASK)
    model = f"--model local-completions --model_args model={MODEL},base_url={url}/v1/completions --batch_size 4"
    run(folder, "lm_eval", f"{model} --tasks local --include_path . --log_samples --output_path lm-eval")
    source, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
    )
    (samples,), errors = folder.glob("lm-eval/**/samples_*.jsonl"), []
    for sample in map(json.loads, samples.read_text().splitlines()):
        question = sample["doc"]["question"]
        for choice, (value, _) in zip(sample["doc"]["choices"], sample["filtered_resps"], strict=True):
            ids, start = torch.tensor(tokenizer(f"{question} {choice}").input_ids), len(tokenizer(question).input_ids)
            logprobs = source(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
            errors.append(abs(logprobs.gather(1, ids[start:, None]).sum().item() - float(value)))
    show(f"lm-eval: {len(errors)} log-likelihoods against transformers", f"within {max(errors):.1e}")
    if max(errors) > 1e-3:
        raise SystemExit("they should agree within 1e-3")


def guidellm(folder: Path, url: str) -> None:
    data = "--data kind=synthetic_text,prompt_tokens=100,output_tokens=48"
    load = "--profile kind=synchronous --constraint kind=max_requests,count=6"
    run(
        folder,
        "guidellm",
        f"run --backend kind=openai_http,target={url} {load} {data} --output kind=json,path=guidellm.json",
    )
    metrics = json.loads((folder / "guidellm.json").read_text())["benchmarks"][0]["metrics"]
    if metrics["request_totals"]["successful"] != 6:
        raise SystemExit(f"guidellm: {metrics['request_totals']}")
    first, later = (
        metrics[name]["successful"]["median"] for name in ("time_to_first_token_ms", "inter_token_latency_ms")
    )
    show("guidellm: first token, then each", f"{first:.0f} ms, {later:.1f} ms")
    ours = run_load(Client(url), Workload(6, 550, 48, 1, 1), 1, poisson=False)
    show("kvbaton bench: first token, then each", f"{ours['ttft_p50_ms']:.0f} ms, {ours['tpot_p50_ms']:.1f} ms")


def aiperf(folder: Path, url: str) -> None:
    """Replays two conversations of three turns, whose history must not be computed again."""
    client = Client(url)
    names = ("request_prompt_tokens_sum", "prefill_tokens_total")
    before = [metric(client, name) for name in names]
    load = "--endpoint-type chat --streaming --concurrency 2 --isl 60 --osl 24"
    turns = "--conversation-num 2 --conversation-turn-mean 3 --conversation-turn-stddev 0"
    run(folder, "aiperf", f"profile --model {MODEL} --url {url} {load} {turns} --no-gpu-telemetry --ui-type none")
    (report,) = folder.glob("artifacts/**/profile_export_aiperf.json")
    figures = json.loads(report.read_text())
    if figures["request_count"]["avg"] != 6:
        raise SystemExit(f"aiperf: {figures['request_count']}")
    sent, computed = (metric(client, name) - earlier for name, earlier in zip(names, before, strict=True))
    show("aiperf: two conversations", f"{figures['output_token_throughput']['avg']:.1f} tokens/s")
    show("aiperf: prompt tokens sent, and computed", f"{sent:.0f}, {computed:.0f}")
    # Three turns send a question six times, and an answer three times. Three of the questions are new.
    if computed > 0.6 * sent:
        raise SystemExit("the later turns should find their history cached")


def behind_gateway(command: str, folder: Path, url: str) -> None:
    words = command.split()
    with serve(*_FLAGS) as second:
        backends = [url, second.client.url]
        with running_gateway(words, backends, folder) as gateway:
            check_chats(words[0], gateway, backends)
            check_load(words[0], gateway, url)


def main() -> None:
    clients = {
        "lm-eval": lm_eval,
        "aiperf": aiperf,
        "guidellm": guidellm,
        "vllm-router": partial(behind_gateway, "vllm-router --policy round_robin"),
        "smg": partial(
            behind_gateway, "smg launch --policy round_robin --disable-tokenizer-autoload --load-monitor-interval 1"
        ),
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clients")
    parser.add_argument("venv", type=Path, help="where the clients are installed")
    parser.add_argument("--only", nargs="+", choices=clients, default=list(clients))
    args = parser.parse_args()
    os.environ["PATH"] = f"{args.venv.resolve() / 'bin'}{os.pathsep}{os.environ['PATH']}"
    with serve(*_FLAGS) as server, tempfile.TemporaryDirectory() as folder:
        for name in args.only:
            clients[name](Path(folder), server.client.url)


if __name__ == "__main__":
    main()
