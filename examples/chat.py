"""Chats with what `export_decoder.py` wrote, with Remelt's runtime alone.

python examples/chat.py FOLDER

Each line of input is a message. The reply is written out as its tokens come.
"""

import argparse
import sys
from pathlib import Path

import tokenizers
import torch

# From here on, importing any of these raises.
ABSENT = ("torch_mlir", "torch._dynamo", "transformers", "remelt.frontend", "remelt.pipelines")
assert not sys.modules.keys() & ABSENT
sys.modules.update(dict.fromkeys(ABSENT))

import remelt.runtime  # noqa: E402

# The markup and the system message that the model was tuned with.
START, END = "<|im_start|>", "<|im_end|>"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--most", type=int, default=256, help="tokens in a reply")
    options = parser.parse_args()
    decoder = remelt.runtime.load(options.folder / "decoder.remelt")
    tokenizer = tokenizers.Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = True  # so that a message cannot hold markup
    start, end = tokenizer.token_to_id(START), tokenizer.token_to_id(END)
    context = decoder.keys0.shape[2]

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text).ids

    pending = [start, *encode(f"system\n{SYSTEM}")]  # what the cache does not have yet
    for line in sys.stdin:
        pending += [end, *encode("\n"), start, *encode(f"user\n{line.strip()}")]
        pending += [end, *encode("\n"), start, *encode("assistant\n")]
        if decoder.length + len(pending) + options.most > context:
            sys.exit(f"the conversation would not fit the cache of {context} tokens")
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        for _ in range(options.most):
            token = int(decoder(torch.tensor([pending])).argmax())
            pending = [] if token == end else [token]
            if not pending:
                break
            print(stream.step(tokenizer, token) or "", end="", flush=True)
        print(flush=True)


if __name__ == "__main__":
    main()
