"""A few steps of TRL's GRPO with rollouts from a live deployment: `python grpo.py URL CHECKPOINT FOLDER`.

It runs in TRL's environment, not kvbaton's. It saves each step's weights in the folder, and its figures in
`figures.json` there.
"""

import json
import sys
from pathlib import Path
from typing import Any

import httpx
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

URL, CHECKPOINT, FOLDER = sys.argv[1:]
TEMPERATURE = 0.9
PROMPTS = [f"Write one line about {topic}:" for topic in ("the sea", "a cat", "the rain", "a train")]

http = httpx.Client(base_url=URL, timeout=600)
tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
figures: dict[str, list[Any]] = {"differences": [], "migrations": [], "versions": []}


@torch.no_grad()
def own_logprobs(model: Any, prompt: list[int], completion: list[int]) -> torch.Tensor:
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(completion)), completion]


def roll_out(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
    """TRL repeats each prompt for its group."""
    group_size = trainer.num_generations
    request = {
        "prompt": tokenizer(prompts[::group_size]).input_ids,
        "n": group_size,
        "seed": trainer.state.global_step,
        "max_tokens": 24,
        "temperature": TEMPERATURE,
        "top_p": 1,  # or the checkpoint's own value would apply
        "logprobs": 0,
        "logprobs_mode": "processed_logprobs",
        "return_token_ids": True,
    }
    reply = http.post("/v1/completions", json=request).raise_for_status().json()
    rollouts = {
        "prompt_ids": [choice["prompt_token_ids"] for choice in reply["choices"]],
        "completion_ids": [choice["token_ids"] for choice in reply["choices"]],
        "logprobs": [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]],
    }
    for prompt, completion, served in zip(*rollouts.values(), strict=True):
        figures["differences"] += (
            (own_logprobs(trainer.model, prompt, completion) - torch.tensor(served)).abs().tolist()
        )
    figures["migrations"].append(reply["stats"]["migrations"])
    figures["versions"].append(reply["stats"]["weight_version"])
    return rollouts


def short_words(completions: list[str], **_: Any) -> list[float]:
    return [len(text.split()) / (1 + len(text)) for text in completions]


class SendWeights(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        model.save_pretrained(FOLDER)
        update = {"model_path": FOLDER, "weight_version": f"step-{state.global_step}"}
        http.post("/update_weights_from_disk", json=update).raise_for_status()


config = GRPOConfig(
    output_dir=FOLDER,
    max_steps=3,
    num_generations=4,
    per_device_train_batch_size=4,
    learning_rate=1e-5,
    temperature=TEMPERATURE,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    save_strategy="no",
    report_to="none",
)
GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32),
    processing_class=tokenizer,
    args=config,
    train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
    reward_funcs=short_words,
    rollout_func=roll_out,
    callbacks=[SendWeights()],
).train()
Path(FOLDER, "figures.json").write_text(json.dumps(figures))
