"""Trains the MTP layer of a converted checkpoint. It is trained as a Llama layer, then converted like the others."""

import math
import random
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import hardshrink, mse_loss
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from kvbaton.engine.checkpoint.weight_files import read_json
from kvbaton.refusals import InputError
from kvbaton.rounding import cdiv
from kvbaton.tools.convert.conversion import convert, converted_settings
from kvbaton.tools.convert.corpus import Conversation, collect
from kvbaton.tools.convert.fitted import Fitted
from kvbaton.tools.convert.llama import Llama, Tensors, ridge, rms_norm

_BATCH_TOKENS = 1536
_MAX_HELD_OUT = 48  # conversations; of fewer than 240, a fifth
_MUON_RATE, _ADAM_RATE = 2e-3, 3e-3
_REGRESSION_WEIGHT = 1.0


class Draft(torch.nn.Module):
    def __init__(self, llama: Llama, vocabulary: int) -> None:
        super().__init__()
        self.llama, width, eps = llama, llama.config.hidden_size, llama.config.rms_norm_eps
        self.head = llama.tensors.get("lm_head.weight", llama.embedding)[:vocabulary].float()
        self.enorm, self.hnorm, self.norm = (torch.nn.RMSNorm(width, eps) for _ in range(3))
        self.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
        self.layer = llama.module(None)
        for name, weight in self.layer.named_parameters():
            if weight.ndim == 2:  # the layer starts by adding nothing to the regression
                torch.nn.init.normal_(weight, std=0 if "o_proj" in name or "down_proj" in name else 0.5 * width**-0.5)
        self.norm.weight.data = llama.tensors["model.norm.weight"].float()

    def tensors(self) -> Tensors:
        named = dict(self.named_parameters())
        return {
            name.removeprefix("layer.") if name != "norm.weight" else "shared_head.norm.weight": named[name]
            for name in named
        }

    def inputs(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """Row j has token j + 1 and hidden state j, and is to predict hidden state j + 1."""
        return self.llama.mtp_input(self.tensors(), tokens[..., 1:-1], hidden[..., :-1, :].float())

    def forward(self, batch: list[Conversation]) -> tuple[Tensor, Tensor]:
        """Predicted and true hidden states of the rows that draft the answers."""
        tokens, hidden = (pad_sequence([c[part] for c in batch], batch_first=True) for part in (0, 1))  # type: ignore[misc]
        rows = torch.arange(tokens.shape[1] - 2)
        used = torch.stack([(rows >= c.answer_start - 2) & (rows < len(c.tokens) - 2) for c in batch])
        predicted = self.llama.run(self.layer, self.eh_proj(self.inputs(tokens, hidden)))
        return self.norm(predicted[used]), hidden[:, 1:][used].float()

    @torch.no_grad()
    def start_from_regression(self, data: list[Conversation]) -> None:
        x = torch.cat([self.inputs(c.tokens, c.hidden)[c.answer_start - 2 :] for c in data])
        y = torch.cat([c.hidden[c.answer_start - 1 :] for c in data]).float() / self.norm.weight
        self.eh_proj.weight.copy_(ridge(x, rms_norm(y, torch.ones(y.shape[1]), 1e-6), 1e-2))

    def loss(self, batch: list[Conversation]) -> Tensor:
        predicted, true = self(batch)
        with torch.no_grad():  # the gradient of cross-entropy, without the denormals that slow a CPU many times over
            student, teacher = ((hidden @ self.head.T).softmax(-1) for hidden in (predicted, true))
            gradient = hardshrink(student.sub_(teacher), 1e-7) @ self.head
        return (predicted * gradient).sum(-1).mean() + _REGRESSION_WEIGHT * mse_loss(predicted, true) / true.var()

    @torch.no_grad()
    def agreement(self, data: list[Conversation]) -> float:
        """How often its best token is the target's."""
        whole = self.llama.tensors.get("lm_head.weight", self.llama.embedding).float()
        pairs = (self([conversation]) for conversation in data)
        return (
            torch.cat([(p @ self.head.T).argmax(1) == (t @ whole.T).argmax(1) for p, t in pairs]).float().mean().item()
        )


def _batches(data: list[Conversation], rng: random.Random) -> list[list[Conversation]]:
    """Of similar lengths, so that little is padding."""
    batches: list[list[Conversation]] = [[]]
    for conversation in sorted(data, key=lambda c: len(c.tokens) + 10 * rng.random()):
        if len(batches[-1]) * len(conversation.tokens) >= _BATCH_TOKENS:
            batches.append([])
        batches[-1].append(conversation)
    return rng.sample(batches, len(batches))


def _orthogonalized(update: Tensor) -> Tensor:
    """Muon's Newton-Schulz step, in float32: torch's own runs in bfloat16, which most CPUs emulate."""
    x = update.T if len(update) > update.shape[1] else update
    x = x / x.norm().clamp_min(1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x.T if len(update) > update.shape[1] else x


def train(draft: Draft, data: list[Conversation], held_out: list[Conversation], epochs: int) -> float:
    rng = random.Random(0)
    draft.start_from_regression(data[:400])
    schedule = [_batches(data, rng) for _ in range(epochs)]
    momenta = {weight: torch.zeros_like(weight) for weight in draft.parameters() if weight.ndim == 2}
    adam = torch.optim.Adam([weight for weight in draft.parameters() if weight.ndim == 1], _ADAM_RATE)
    steps, step, agreement = sum(map(len, schedule)), 0, 0.0
    with tqdm(desc="Training", total=steps, unit="step") as progress:
        for batches in schedule:
            for batch in batches:
                step += 1
                pace = min(step / 20, 1 - (step - 1) / steps)
                draft.zero_grad()
                draft.loss(batch).backward()
                adam.param_groups[0]["lr"] = _ADAM_RATE * pace
                adam.step()
                for weight, momentum in momenta.items():
                    assert weight.grad is not None
                    update = _orthogonalized(weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9))
                    rate = _MUON_RATE * pace
                    weight.data.mul_(1 - 0.1 * rate).sub_(update, alpha=0.2 * rate * math.sqrt(max(weight.shape)))
                progress.update()
            agreement = draft.agreement(held_out)
            progress.set_postfix_str(f"held-out agreement {agreement:.1%}")
    return agreement


def fit(model: Path, tokens: int, epochs: int, vocabulary: int, threads: int | None, keep: Path | None) -> None:
    if not (settings := converted_settings(model)):
        raise InputError(f"{model} was not written by `kvbaton convert`")
    if threads:
        torch.set_num_threads(threads)
    torch.manual_seed(0)
    llama = Llama(settings["source"])
    vocabulary = min(vocabulary, llama.config.vocab_size)
    data = collect(model, tokens, threads, keep)
    draft = Draft(llama, vocabulary)
    torch.set_flush_denormal(True)  # sharp attention makes them too
    num_held_out = min(_MAX_HELD_OUT, cdiv(len(data), 5))
    agreement = train(draft, data[num_held_out:], data[:num_held_out], epochs)
    torch.set_flush_denormal(False)
    command = f"kvbaton fit --tokens {tokens} --epochs {epochs} --draft-vocab-size {vocabulary}"
    mtp = {name: weight.detach().to(llama.embedding.dtype) for name, weight in draft.tensors().items()}
    fitted = Fitted(mtp, vocabulary, note=f"Fitted to {settings['source']}, on its own answers, by: {command}")
    index_topk = read_json(model / "config.json").get("index_topk")
    convert(llama.source, model, index_topk, fitted, widths=settings.get("widths"))
    fitted.save(model / "fitted.tensors")
    print(f"The MTP layer agrees with the model on {agreement:.1%} of held-out tokens.")
    print(f"It is in {model}; `kvbaton convert --fitted {model / 'fitted.tensors'}` puts it in another conversion.")
