"""Exports a chat model as one bundle with its cache, and checks `chat.py` against eager.

python examples/export_decoder.py [FOLDER]    # FOLDER keeps the bundle and its tokenizer
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from evidence import generated_kernels

import remelt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "And what is that city known for?"]
LONGEST_REPLY = 48


class Decoder(torch.nn.Module):
    """Takes a prompt or one token, adds it to its cache, and gives the logits of the next token."""

    def __init__(self, model: transformers.PreTrainedModel, context: int) -> None:
        super().__init__()
        config, self.model, self.context = model.config, model, context
        shape = (1, config.num_key_value_heads, context, config.head_dim)
        self.register_buffer("length", torch.tensor(0), persistent=False)
        for layer in range(config.num_hidden_layers):
            for name in (f"keys{layer}", f"values{layer}"):
                self.register_buffer(name, torch.zeros(shape, dtype=model.dtype), persistent=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        cache = transformers.StaticCache(self.model.config, self.context)
        for number, layer in enumerate(cache.layers):
            keys, values = getattr(self, f"keys{number}"), getattr(self, f"values{number}")
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values, layer.cumulative_length = keys, values, self.length.clone()
        logits = self.model(tokens, past_key_values=cache, logits_to_keep=1).logits
        self.length += tokens.shape[1]
        return logits[:, -1]


def export(model: transformers.PreTrainedModel, path: Path, context: int = 2048) -> None:
    """The example is as long as a usual prompt, since the schedules are chosen for it."""
    shapes = ({1: torch.export.Dim("length", min=1, max=context)},)
    example = torch.zeros(1, 128, dtype=torch.int64)
    remelt.export(Decoder(model, context).eval(), (example,), path, dynamic_shapes=shapes)


def eager_replies(model, tokenizer) -> list[str]:
    messages, replies = [], []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        (tokens,) = model.generate(**prompt, max_new_tokens=LONGEST_REPLY, do_sample=False)
        reply = tokens[prompt.input_ids.shape[1] :]
        replies.append(tokenizer.decode(reply, skip_special_tokens=True))
        messages.append({"role": "assistant", "content": replies[-1]})
    return replies


def export_and_check(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer.save_pretrained(folder)
    export(model, folder / "decoder.remelt")

    chat = [sys.executable, Path(__file__).with_name("chat.py"), folder, f"--most={LONGEST_REPLY}"]
    lines = "\n".join(QUESTIONS)
    done = subprocess.run(chat, input=lines, stdout=subprocess.PIPE, text=True, check=True)
    print(done.stdout, end="")
    expected = "".join(f"{reply}\n" for reply in eager_replies(model, tokenizer))
    assert done.stdout == expected, f"eager wrote {expected!r}"
    with generated_kernels():
        remelt.runtime.load(folder / "decoder.remelt")(torch.tensor([[1]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="a temporary one by default")
    with tempfile.TemporaryDirectory() as scratch:
        export_and_check(parser.parse_args().folder or Path(scratch))


if __name__ == "__main__":
    main()
