"""Exports all-MiniLM-L6-v2 with dynamic shapes, and checks `serve_embedder.py` against eager.

python examples/export_embedder.py [FOLDER]    # FOLDER keeps the bundle and its tokenizer
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from evidence import generated_kernels

import remelt

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
REQUESTS = [
    ["A cat sleeps on the sofa.", "Stocks fell sharply on Monday.", "The kitten is napping."],
    ["One sentence, alone in its batch, and a good deal longer than any that the export saw."],
    ["", "Größe", *(f"Sentence number {n}" for n in range(7))],
]


class Embedder(torch.nn.Module):
    """The encoder, the mean over its tokens, and a normalisation, as the model card has them."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(MODEL)

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        hidden, weights = self.encoder(tokens, mask).last_hidden_state, mask.unsqueeze(-1)
        return torch.nn.functional.normalize((hidden * weights).sum(1) / weights.sum(1))


def export_and_check(folder: Path) -> None:
    model, tokenizer = Embedder().eval(), transformers.AutoTokenizer.from_pretrained(MODEL)

    def encode(sentences: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        batch = tokenizer(sentences, padding=True, return_tensors="pt")
        return batch.input_ids, batch.attention_mask

    sizes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", min=2, max=256)}
    tokenizer.save_pretrained(folder)
    examples = encode(["Hello.", "Good morning."])
    remelt.export(model, examples, folder / "embedder.remelt", dynamic_shapes=(sizes, sizes))

    server = [sys.executable, Path(__file__).with_name("serve_embedder.py"), folder]
    lines = "\n".join(map(json.dumps, REQUESTS))
    done = subprocess.run(server, input=lines, stdout=subprocess.PIPE, text=True, check=True)
    for sentences, reply in zip(REQUESTS, done.stdout.splitlines(), strict=True):
        tokens, mask = encode(sentences)
        with torch.no_grad():
            served, expected = torch.tensor(json.loads(reply)), model(tokens, mask)
        print(f"{list(tokens.shape)} tokens: within {(served - expected).abs().max():.1e} of eager")
        torch.testing.assert_close(served, expected)
    with generated_kernels():
        remelt.runtime.load(folder / "embedder.remelt")(*examples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="a temporary one by default")
    with tempfile.TemporaryDirectory() as scratch:
        export_and_check(parser.parse_args().folder or Path(scratch))


if __name__ == "__main__":
    main()
