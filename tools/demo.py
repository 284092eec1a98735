"""Trains a small transformer twice from the same weights, in eager and compiled, and compares.

It learns the characters of `this`, the Zen of Python, so there is nothing to download.
"""

import codecs
import contextlib
import copy
import io
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

STEPS, BATCH, LENGTH, WIDTH, HEADS, LAYERS = 60, 16, 128, 128, 4, 2


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Any:
        heads = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = (part.transpose(1, 2) for part in heads.unbind(2))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * value)


class _Transformer(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH) / 4)
        self.blocks = nn.Sequential(*(_Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, window: Tensor) -> Tensor:
        """The loss of predicting each character of `window` from those before it."""
        logits = self.head(self.blocks(self.embed(window[:, :-1]) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), window[:, 1:].flatten())


@dataclass
class _Run:
    model: nn.Module
    function: Callable[[Tensor], Tensor]
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)

    def step(self, window: Tensor) -> None:
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.function(window)
        loss.backward()  # type: ignore[no-untyped-call]
        self.optimizer.step()
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(loss.item())

    def saved_bytes(self, window: Tensor) -> int:
        """The memory that autograd holds after a forward, but for the parameters and the input."""
        held: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.function(window)
        for tensor in (window, *self.model.parameters()):
            held.pop(tensor.untyped_storage().data_ptr(), None)
        return sum(held.values())


def _text() -> Tensor:
    with contextlib.redirect_stdout(io.StringIO()):  # importing it prints it
        import this
    characters = codecs.decode(this.s, "rot13")
    alphabet = sorted(set(characters))
    return torch.tensor([alphabet.index(character) for character in characters])


def main() -> None:
    torch.manual_seed(0)
    text = _text()
    windows = text.unfold(0, LENGTH + 1, 1)
    batches = [windows[rows] for rows in torch.randint(len(windows), (STEPS, BATCH))]
    model = _Transformer(int(text.max()) + 1)
    clone = copy.deepcopy(model)
    eager, ours = _Run(model, model), _Run(clone, torch.compile(clone, backend="remelt"))
    print(
        f"A transformer of {LAYERS} layers and {sum(p.numel() for p in model.parameters()):,} "
        f"parameters learns the Zen of Python.\nCPU threads: {torch.get_num_threads()}. "
        "The first step compiles, or loads what an earlier run compiled."
    )
    with tqdm(batches, "training", unit="step", ncols=80, mininterval=0.5) as progress:
        for window in progress:
            for run in (eager, ours):  # in turns, so that a busy machine slows both alike
                run.step(window)
            progress.set_postfix_str(f"loss {ours.losses[-1]:.3f}", refresh=False)
    rows: dict[str, Callable[[_Run], str]] = {
        "first loss": lambda run: f"{run.losses[0]:.4f}",
        "last loss": lambda run: f"{run.losses[-1]:.4f}",
        "first step": lambda run: f"{run.seconds[0]:.2f} s",
        "median step": lambda run: f"{1000 * statistics.median(run.seconds[1:]):.1f} ms",
        "saved for backward": lambda run: f"{run.saved_bytes(batches[0]) / 2**20:.2f} MiB",
    }
    print(f"\n{'':20}{'eager':>12}{'remelt':>12}")
    for name, measure in rows.items():
        print(f"{name:20}{measure(eager):>12}{measure(ours):>12}")


if __name__ == "__main__":
    main()
