"""Records what a release promises, by running it: `python -m tests.release.record KVBATON FOLDER`.

KVBATON is that release's installed command. FOLDER is new, beside this file; the tests check every such folder.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.release import bits, surface
from tests.support import tiny
from tests.support.deploy import Served, flags, until

CONFIG = """\
version: 1
model-path: converted
served-model-name: tiny
hicache-storage: store
hicache-storage-size: 0.5
hicache-size: 0.01
page_size: 8
kv-cache-dtype: bfloat16
max-total-tokens: 512
chunked-prefill-size: 16
max-running-requests: 8
speculative-algorithm: NEXTN
speculative-num-steps: 2
disaggregation-transfer-backend: nixl
prefill-workers: 1
decode-workers: 1
threads: 1
tool-call-parser: glm47
drain-timeout: 5
"""
# Five whole pages, and the token that decode starts from.
REQUEST = {"prompt": tiny.prompt(41), "max_tokens": 7, "seed": 3, "logprobs": 2, "ignore_eos": True}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def record_bits(kvbaton, scratch):
    pinned = {}
    for case in bits.CASES:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        arguments = flags(bits.worker_options(case, folder))
        with Served(folder, *arguments, command=kvbaton, env=bits.environment(case)) as server:
            pinned[case] = bits.observe(server, case, folder)
    return pinned


def record_surface(kvbaton, scratch):
    model = tiny.write_checkpoint(scratch / "model", "deepseek")
    with Served(scratch, f"--model-path={model}", command=kvbaton) as server:
        return surface.command_line(kvbaton) | surface.http(server)


def record_stored_formats(kvbaton, folder):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    shape |= {"vocab_size": tiny.VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 512}
    LlamaForCausalLM(LlamaConfig(**shape, initializer_range=0.2, eos_token_id=tiny.EOS)).save_pretrained(
        folder / "llama"
    )
    tiny.write_tokenizer(folder / "llama")
    subprocess.run([*kvbaton, "convert", "llama", "converted", "--index-topk=12"], cwd=folder, check=True)
    subprocess.run([*kvbaton, "fit", "converted", "--tokens=4000", "--draft-vocab-size=250"], cwd=folder, check=True)
    (folder / "converted" / "fitted.tensors").rename(folder / "fitted.tensors")
    (folder / "config.yaml").write_text(CONFIG)
    with Served(folder, "--config=config.yaml", command=kvbaton) as server:
        reply = server.complete(REQUEST)
        until(lambda: server.metric("store_writes_total") == 5)
    write_json(folder / "answer.json", {"request": REQUEST, "choices": reply["choices"], "stats": reply["stats"]})


def record(kvbaton, output):
    output.mkdir()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_json(output / "bits.json", record_bits(kvbaton, scratch))
        (output / "surface.txt").write_text("\n".join(sorted(record_surface(kvbaton, scratch))) + "\n")
        record_stored_formats(kvbaton, scratch / "stored")
        shutil.copytree(scratch / "stored", output / "stored", ignore=shutil.ignore_patterns("*.log", "*.lock"))


if __name__ == "__main__":
    record([str(Path(sys.argv[1]).absolute())], Path(sys.argv[2]))
