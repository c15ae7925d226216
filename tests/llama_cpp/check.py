"""Serves files that llama.cpp's converter and quantizer made, and compares the answers with llama.cpp's own.

    python -m tests.llama_cpp.check CHECKOUT

CHECKOUT is llama.cpp's source, and the packages `llama-cpp-python` and `sentencepiece` must be installed. For each
family and recipe, these must hold:

- The token ids are those of the source's tokenizer, and a chat's prompt is the source's too.
- Every weight is near the source's, under the source's name.
- The logprobs are on average no further than llama.cpp's from those of transformers on the dequantized weights.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.gguf.header import read_header
from kvbaton.engine.checkpoint.gguf.metadata import Metadata
from kvbaton.engine.checkpoint.gguf.vocabulary import Vocabulary
from kvbaton.engine.checkpoint.reader import as_tensor
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.text.formats.conversation import Conversation, Message
from kvbaton.text.tokenizer import ModelTokenizer
from kvbaton.tools.sample_text import sample_text
from tests.llama_cpp import sources
from tests.llama_cpp.peer import LlamaCpp
from tests.support import tiny
from tests.support.oracle import oracle, token_logprobs
from tests.text.test_tiktoken_vocabulary import mixed

TEXT_TOKENS = 200
NUM_TEXTS = 8
# llama.cpp departs from these published rules at digits, changes of case, combining marks and wide spaces. So its ids
# are compared only on lowercase ASCII without digits. The source's ids are compared on every kind of text.
APPROXIMATED_RULES = ("deepseek-llm", "kimi-k2")
LEAST_SIMILARITY = 0.9  # the cosine between a weight and its source, which even two bits keep


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--families", nargs="+", default=list(sources.FAMILIES), choices=sources.FAMILIES)
    parser.add_argument("--recipes", nargs="+", default=["Q4_K_M"], help="V4 always gets MXFP4_MOE")
    parser.add_argument(
        "--tokenizer",
        nargs=2,
        action="append",
        default=[],
        metavar=("FAMILY", "FILE"),
        help="a family's published tokenizer.json, in place of a small one that is trained here",
    )
    return parser.parse_args()


def load_tokenizer(files, model_type="deepseek_v3"):
    return ModelTokenizer(files, model_name="", model_type=model_type, vocab_size=0, eos_token_ids=())


def encode(tokenizer, text):
    return tokenizer.encode(text, 1 << 20, add_special_tokens=False)


def check_llama_cpps_vocabulary(checkout):
    """The checkout has DeepSeek-V2's real vocabulary, with the ids that its published tokenizer gave some texts."""
    file = checkout / "models" / "ggml-vocab-deepseek-llm.gguf"
    metadata = Metadata(read_header(iter([file.read_bytes()])).metadata)
    tokenizer = load_tokenizer(Vocabulary(metadata, vocab_size=102_400).text_files())
    *texts, _ = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    assert [encode(tokenizer, text) for text in texts] == expected
    print(f"{file.name}: all {len(texts)} texts have the published tokenizer's ids")


def check_text(checkpoint, source, their_model, pre):
    ours, theirs = (load_tokenizer(each.text_files(), each.config.model_type) for each in (checkpoint, source))
    text = sample_text()[:20_000] + "".join(sources.control_tokens(pre)) + "<think>" + mixed(0, 3000)
    assert encode(ours, text) == encode(theirs, text), "the ids are not the source's"
    chat = Conversation(messages=[Message(role="user", content="Hello")])
    assert ours.chat_format.render(chat) == theirs.chat_format.render(chat)
    lines = [*sample_text()[:5000].splitlines(), *(mixed(seed, 12) for seed in range(200))]
    if pre in APPROXIMATED_RULES:
        lines = [re.sub("[^ -/:-~]", "", line).lower() for line in lines]
    return [line for line in lines if encode(ours, line) != their_model.encode(line)]


def dequantize(checkpoint):
    """Decodes the file with the `gguf` package, and puts `kv_b_proj` together again."""
    import gguf

    read = checkpoint.source.open()
    weights = {}
    for name in checkpoint.config.tensors:
        weights[name] = as_tensor(read(name, ()))
        if weights[name].dtype == torch.uint8:
            kind = gguf.GGMLQuantizationType[checkpoint.headers[name].dtype]
            weights[name] = torch.from_numpy(gguf.dequantize(weights[name].numpy(), kind))
    for name in [name for name in weights if "k_b_proj" in name]:
        by_head = (checkpoint.config.num_attention_heads, -1)
        keys, values = (weights.pop(each).unflatten(0, by_head) for each in (name, name.replace("k_b", "v_b")))
        weights[name.replace("k_b", "kv_b")] = torch.cat([keys.mT, values], dim=1).flatten(0, 1)
    return weights


def dequantized_oracle(checkpoint, source, source_weights, folder):
    """Has the source's own config, and weights that were each compared with the source's."""
    weights = dequantize(checkpoint)
    for name, weight in weights.items():
        similarity = torch.cosine_similarity(weight.flatten().float(), source_weights[name].flatten().float(), dim=0)
        assert similarity > LEAST_SIMILARITY, f"{name} is not the source's"
    folder.mkdir()
    shutil.copyfile(Path(source.path, "config.json"), folder / "config.json")
    widened = {name: weight.to(source_weights[name].dtype).contiguous() for name, weight in weights.items()}
    save_file(widened, folder / "model.safetensors", {"format": "pt"})
    return oracle(folder)


def logprob_errors(path, their_model, tokenizer, exact_model):
    """Returns our errors and llama.cpp's for each token of some texts. Both have their default arithmetic."""
    text_ids = tokenizer.encode(sample_text()[:40_000], add_special_tokens=False).ids
    texts = [text_ids[number * TEXT_TOKENS :][:TEXT_TOKENS] for number in range(NUM_TEXTS)]
    exact = np.array([token_logprobs(exact_model, text) for text in texts])
    theirs = [their_model.token_logprobs(text) for text in texts]
    engine = tiny.engine(str(path), page_size=128, speculative_algorithm="none")
    answers = engine.generate([(text, SequenceParams(max_tokens=0, prompt_logprobs=0)) for text in texts])
    ours = [[logprob.value for logprob in answer.logprobs] for answer in answers]
    return abs(exact - ours), abs(exact - theirs)


def check_family(peer, variant, recipes, published_tokenizer, folder):
    """Prints a line for each recipe, and returns whether ours was as near as llama.cpp's with each."""
    family = sources.FAMILIES[variant]
    if published_tokenizer:
        tokenizer, pre = Tokenizer.from_file(published_tokenizer), None
    else:
        tokenizer, pre = sources.stand_in_tokenizer(family.pre), family.pre
    template = peer.checkout / "models" / "templates" / f"{family.template}.jinja"
    source_weights = sources.write_source(folder / "source", variant, tokenizer, template)
    source = open_checkpoint(str(folder / "source"), parse_config)
    peer.convert(source.path, folder / "bf16.gguf", pre=pre)
    if variant == "v4":
        peer.convert(source.path, folder / "mtp-bf16.gguf", "--mtp", pre=pre)
        recipes = ["MXFP4_MOE"]

    passed = True
    for recipe in recipes:
        path = folder / f"{recipe}.gguf"
        peer.quantize(folder / "bf16.gguf", path, recipe)
        checkpoint = open_checkpoint(str(path), parse_config)
        assert checkpoint.config.has_mtp == (variant in ("glm flash", "deepseek", "glm", "v4"))
        settings = [each.config.without_mtp().fingerprint_values() | {"dtype": ""} for each in (checkpoint, source)]
        assert settings[0] == settings[1], json.dumps(settings)
        exact_model = dequantized_oracle(checkpoint, source, source_weights, folder / recipe)
        their_model = peer.load(path, source.container.raw_config.get("rope_scaling") or {})
        split_otherwise = check_text(checkpoint, source, their_model, family.pre)
        ours, theirs = logprob_errors(path, their_model, tokenizer, exact_model)
        is_as_near = ours.mean() <= theirs.mean()
        passed &= is_as_near and not split_otherwise
        print(
            f"{checkpoint.config.model_type:14} {recipe:10} "
            f"mean error {ours.mean():.4f}, llama.cpp's {theirs.mean():.4f}; "
            f"median {np.median(ours):.4f}, llama.cpp's {np.median(theirs):.4f}{'' if is_as_near else '  FURTHER'}",
            flush=True,
        )
        if split_otherwise:
            print(
                f"  llama.cpp gives {len(split_otherwise)} texts other ids, such as {min(split_otherwise, key=len)!r}"
            )
    return passed


def main():
    arguments = read_arguments()
    transformers.logging.set_verbosity_error()  # it would list the MTP layer's tensors, which it does not use
    transformers.logging.disable_progress_bar()
    log = Path(tempfile.mkstemp(prefix="llama-cpp-", suffix=".log")[1])
    print(f"llama.cpp's output goes to {log}")
    peer = LlamaCpp(arguments.checkout, log)
    check_llama_cpps_vocabulary(arguments.checkout)
    results = []
    for variant in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = dict(arguments.tokenizer).get(variant)
            results.append(check_family(peer, variant, arguments.recipes, tokenizer, Path(folder)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
