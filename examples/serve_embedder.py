"""Serves what `export_embedder.py` wrote, with Remelt's runtime alone.

echo '["A cat sleeps.", "The kitten is napping."]' | python examples/serve_embedder.py FOLDER

Each line of input is a JSON list of sentences, and each line of output a list of their embeddings.
"""

import argparse
import json
import sys
from pathlib import Path

import tokenizers
import torch

# From here on, importing any of these raises.
ABSENT = ("torch_mlir", "torch._dynamo", "transformers", "remelt.frontend", "remelt.pipelines")
assert not sys.modules.keys() & ABSENT
sys.modules.update(dict.fromkeys(ABSENT))

import remelt.runtime  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    embed = remelt.runtime.load(folder / "embedder.remelt")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    for line in sys.stdin:
        batch = tokenizer.encode_batch(json.loads(line))
        tokens = torch.tensor([each.ids for each in batch])
        mask = torch.tensor([each.attention_mask for each in batch])
        print(json.dumps(embed(tokens, mask).tolist()), flush=True)


if __name__ == "__main__":
    main()
