"""Generates text from distilgpt2 with a KV cache, and gets the tokens that eager gets."""

import torch
import transformers
from evidence import generated_kernels

MODEL = "distilbert/distilgpt2"
PROMPT = "The best way to speed up a program is"


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    prompt = tokenizer(PROMPT, return_tensors="pt")

    def generate(cache: str) -> list[int]:
        (tokens,) = model.generate(
            **prompt,
            max_new_tokens=24,
            do_sample=False,
            no_repeat_ngram_size=2,
            cache_implementation=cache,
            pad_token_id=tokenizer.eos_token_id,
        )
        return tokens.tolist()

    expected = generate("dynamic")
    model.forward = torch.compile(model.forward, backend="remelt", fullgraph=True)
    # A static cache is written in place, a row for each token. A dynamic one grows, so its
    # length becomes a symbolic size.
    for cache in ("static", "dynamic"):
        with generated_kernels():
            tokens = generate(cache)
            print(f"With a {cache} cache: {tokenizer.decode(tokens)!r}")
        assert tokens == expected, f"eager wrote {tokenizer.decode(expected)!r}"


if __name__ == "__main__":
    main()
