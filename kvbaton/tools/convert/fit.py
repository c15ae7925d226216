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
from kvbaton.tools.convert.corpus import TrainingConversation, collect
from kvbaton.tools.convert.fitted import Fitted
from kvbaton.tools.convert.llama import Llama, Tensors, ridge, rms_norm

_BATCH_TOKENS = 1536
_MAX_HELD_OUT = 48  # a fifth of the conversations are held out, up to this many
_MAX_REGRESSED = 400  # the conversations that the first `eh_proj` is regressed on
_WARM_UP_STEPS = 20
_MUON_RATE = 2e-3  # for matrices
_ADAM_RATE = 3e-3  # for vectors
_HIDDEN_LOSS_WEIGHT = 1.0


class TrainableMtpLayer(torch.nn.Module):
    """Predicts the model's next hidden state. Its output head has only the first `vocabulary` token ids."""

    def __init__(self, llama: Llama, vocabulary: int) -> None:
        super().__init__()
        width = llama.config.hidden_size
        eps = llama.config.rms_norm_eps
        self.llama = llama
        self.head = llama.head[:vocabulary].float()
        self.enorm = torch.nn.RMSNorm(width, eps)
        self.hnorm = torch.nn.RMSNorm(width, eps)
        self.norm = torch.nn.RMSNorm(width, eps)
        self.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
        self.layer = llama.decoder_layer(None)
        for name, weight in self.layer.named_parameters():
            if weight.ndim == 2:
                is_output = "o_proj" in name or "down_proj" in name  # so the layer starts by adding nothing
                torch.nn.init.normal_(weight, std=0 if is_output else 0.5 * width**-0.5)
        self.norm.weight.data = llama.tensors["model.norm.weight"].float()

    def tensors(self) -> Tensors:
        """Returns the parameters by the names that an MTP layer has in a checkpoint."""
        tensors: Tensors = {name.removeprefix("layer."): weight for name, weight in self.named_parameters()}
        tensors["shared_head.norm.weight"] = tensors.pop("norm.weight")
        return tensors

    def inputs(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """Returns `eh_proj`'s inputs. Row j has token j + 1 and hidden state j, and predicts hidden state j + 1."""
        return self.llama.mtp_input(self.tensors(), tokens[..., 1:-1], hidden[..., :-1, :].float())

    def forward(self, batch: list[TrainingConversation]) -> tuple[Tensor, Tensor]:
        """Returns the predicted and the true hidden states of the rows that draft the answers."""
        tokens = pad_sequence([each.tokens for each in batch], batch_first=True)
        hidden = pad_sequence([each.hidden for each in batch], batch_first=True)
        drafted_position = torch.arange(2, tokens.shape[1])  # row j drafts token j + 2
        in_answer = torch.stack(
            [(drafted_position >= each.answer_start) & (drafted_position < len(each.tokens)) for each in batch]
        )
        predicted = self.llama.run_layer(self.layer, self.eh_proj(self.inputs(tokens, hidden)))
        return self.norm(predicted[in_answer]), hidden[:, 1:][in_answer].float()

    @torch.no_grad()
    def start_from_regression(self, data: list[TrainingConversation]) -> None:
        """Sets `eh_proj` to the best linear prediction."""
        x = torch.cat([self.inputs(each.tokens, each.hidden)[each.answer_start - 2 :] for each in data])
        y = torch.cat([each.hidden[each.answer_start - 1 :] for each in data]).float() / self.norm.weight
        unit_y = rms_norm(y, torch.ones(y.shape[1]), 1e-6)
        self.eh_proj.weight.copy_(ridge(x, unit_y, 1e-2))

    def loss(self, batch: list[TrainingConversation]) -> Tensor:
        """Returns a value whose gradient is that of cross-entropy with the model, plus the hidden states' error."""
        predicted, true = self(batch)
        with torch.no_grad():  # by hand, to leave out the denormals that slow a CPU many times over
            student = (predicted @ self.head.T).softmax(-1)
            teacher = (true @ self.head.T).softmax(-1)
            gradient = hardshrink(student.sub_(teacher), 1e-7) @ self.head
        distillation = (predicted * gradient).sum(-1).mean()
        return distillation + _HIDDEN_LOSS_WEIGHT * mse_loss(predicted, true) / true.var()

    @torch.no_grad()
    def agreement(self, data: list[TrainingConversation]) -> float:
        """Returns how often the layer's best token is the model's."""
        whole_head = self.llama.head.float()
        agrees = []
        for conversation in data:
            predicted, true = self([conversation])
            agrees.append((predicted @ self.head.T).argmax(1) == (true @ whole_head.T).argmax(1))
        return torch.cat(agrees).float().mean().item()


def _batches(data: list[TrainingConversation], rng: random.Random) -> list[list[TrainingConversation]]:
    """Returns shuffled batches. Each has conversations of similar lengths, so that little is padding."""
    batches: list[list[TrainingConversation]] = [[]]
    for conversation in sorted(data, key=lambda each: len(each.tokens) + 10 * rng.random()):
        if len(batches[-1]) * len(conversation.tokens) >= _BATCH_TOKENS:
            batches.append([])
        batches[-1].append(conversation)
    return rng.sample(batches, len(batches))


def _orthogonalized(update: Tensor) -> Tensor:
    """Runs Muon's Newton-Schulz iteration in float32. torch's own runs in bfloat16, which most CPUs emulate."""
    is_tall = len(update) > update.shape[1]
    x = update.T if is_tall else update
    x = x / x.norm().clamp_min(1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x.T if is_tall else x


def _muon_step(weight: Tensor, momentum: Tensor, rate: float) -> None:
    assert weight.grad is not None
    momentum.lerp_(weight.grad, 0.1)
    update = _orthogonalized(weight.grad.lerp(momentum, 0.9))  # Nesterov's momentum
    weight.data.mul_(1 - 0.1 * rate)  # weight decay
    weight.data.sub_(update, alpha=0.2 * rate * math.sqrt(max(weight.shape)))


def train(
    layer: TrainableMtpLayer, data: list[TrainingConversation], held_out: list[TrainingConversation], epochs: int
) -> float:
    """Returns the trained layer's agreement with the model on the held-out conversations."""
    rng = random.Random(0)
    layer.start_from_regression(data[:_MAX_REGRESSED])
    batches_by_epoch = [_batches(data, rng) for _ in range(epochs)]
    momenta = {weight: torch.zeros_like(weight) for weight in layer.parameters() if weight.ndim == 2}
    adam = torch.optim.Adam([weight for weight in layer.parameters() if weight.ndim == 1], _ADAM_RATE)
    num_steps = sum(len(batches) for batches in batches_by_epoch)
    step = 0
    agreement = 0.0
    with tqdm(desc="Training", total=num_steps, unit="step") as progress:
        for batches in batches_by_epoch:
            for batch in batches:
                step += 1
                rate_factor = min(step / _WARM_UP_STEPS, 1 - (step - 1) / num_steps)  # it rises, and then falls to 0
                layer.zero_grad()
                layer.loss(batch).backward()
                adam.param_groups[0]["lr"] = _ADAM_RATE * rate_factor
                adam.step()
                for weight, momentum in momenta.items():
                    _muon_step(weight, momentum, _MUON_RATE * rate_factor)
                progress.update()
            agreement = layer.agreement(held_out)
            progress.set_postfix_str(f"held-out agreement {agreement:.1%}")
    return agreement


def fit(model: Path, tokens: int, epochs: int, vocabulary: int, threads: int | None, keep: Path | None) -> None:
    """Trains an MTP layer on `tokens` of the model's own answers, and converts the model again with that layer.

    `keep` is a folder for the training data, so that another run can reuse it.
    """
    settings = converted_settings(model)
    if not settings:
        raise InputError(f"{model} was not written by `kvbaton convert`")
    if threads:
        torch.set_num_threads(threads)
    torch.manual_seed(0)
    llama = Llama(settings["source"])
    vocabulary = min(vocabulary, llama.config.vocab_size)
    data = collect(model, tokens, threads, keep)

    layer = TrainableMtpLayer(llama, vocabulary)
    num_held_out = min(_MAX_HELD_OUT, cdiv(len(data), 5))
    torch.set_flush_denormal(True)  # sharp attention makes denormals, which are slow
    agreement = train(layer, data[num_held_out:], data[:num_held_out], epochs)
    torch.set_flush_denormal(False)

    command = f"kvbaton fit --tokens {tokens} --epochs {epochs} --draft-vocab-size {vocabulary}"
    mtp = {name: weight.detach().to(llama.embedding.dtype) for name, weight in layer.tensors().items()}
    fitted = Fitted(mtp, vocabulary, note=f"Fitted to {settings['source']}, on its own answers, by: {command}")
    index_topk = read_json(model / "config.json").get("index_topk")
    convert(llama.source, model, index_topk, fitted, widths=settings.get("widths"))
    fitted.save(model / "fitted.tensors")
    print(f"The MTP layer agrees with the model on {agreement:.1%} of held-out tokens.")
    print(f"It is in {model}; `kvbaton convert --fitted {model / 'fitted.tensors'}` puts it in another conversion.")
