"""Lists what training steps of many architectures from transformers still send to ATen.

    python benchmarks/architectures.py [name ...]

Each is a small model with random weights, so nothing is downloaded. A fallback's time is that of
its call alone, beside the sum of the step's kernels and calls, as on the page of `remelt.explain`.
"""

import argparse
import logging
from collections import Counter

import torch
import transformers

import remelt
from remelt.tools import timing

SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd"), 256),
    **dict.fromkeys(("intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), 512),
    **dict.fromkeys(
        ("num_hidden_layers", "n_layer", "num_layers", "encoder_layers", "decoder_layers"), 1
    ),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), 4),
    **dict.fromkeys(("n_head", "encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 8),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 128),
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "vocab_size": 2000,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
OWN = {
    "t5": {"decoder_start_token_id": 1},
    "deepseek_v3": {"first_k_dense_replace": 0, "n_group": 2, "topk_group": 1},
    "llama4_text": {"intermediate_size_mlp": 512},
    "mamba": {"intermediate_size": 512},
    "swin": {"depths": [2, 1], "num_heads": [3, 6], "num_layers": 2, "hidden_size": 192},
    "convnext": {"depths": [1, 1, 1, 1]},
    "resnet": {"depths": [1, 1, 1, 1]},
    "segformer": {"depths": [1, 1, 1, 1], "num_attention_heads": [1, 2, 5, 8]},
}
KINDS = {
    "CausalLM": """gpt2 llama mistral qwen3 gemma2 phi3 gpt_neox gptj opt bloom falcon mixtral
        qwen3_moe olmoe deepseek_v3 gpt_oss llama4_text mamba""",
    "MaskedLM": "bert deberta-v2 modernbert",
    "Seq2SeqLM": "t5 bart",
    "ImageClassification": "vit swin convnext resnet segformer",
    "CTC": "wav2vec2",
}
ARCHITECTURES = {name: kind for kind, names in KINDS.items() for name in names.split()}


def build(name: str) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    defaults, kind = transformers.AutoConfig.for_model(name), ARCHITECTURES[name]
    known = {key: value for key, value in SMALL.items() if key in defaults.to_dict()}
    config = transformers.AutoConfig.for_model(name, **known | OWN.get(name, {}))
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config).train()
    if kind == "ImageClassification":
        return model, {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.tensor([0, 1])}
    if kind == "CTC":
        return model, {"input_values": torch.randn(2, 8000), "labels": torch.randint(1, 30, (2, 5))}
    tokens = torch.randint(3, 2000, (4, 16 if name == "mamba" else 128))
    return model, {"input_ids": tokens, "labels": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    logging.getLogger("remelt").setLevel("ERROR")
    transformers.logging.set_verbosity_error()
    print("| architecture | graph breaks | step, ms | fallbacks, ms |\n|---|---|---|---|")
    for name in parser.parse_args().names:
        torch.compiler.reset()
        model, inputs = build(name)
        report = remelt.explain(lambda model=model, inputs=inputs: model(**inputs).loss)
        step, fallbacks = 0.0, Counter(dict.fromkeys((x.op for x in report.fallbacks), 0.0))
        for details, runs in report._details.items():
            pairs = zip(details.launches, timing.measure(details), strict=True)
            step += runs * sum(launch.runs * time.seconds for launch, time in pairs if time)
            for call, seconds in zip(details.calls, timing.of_calls(details), strict=True):
                step += (total := runs * call.runs * (seconds or 0))
                if not call.is_library:
                    fallbacks[call.op] += total
        listed = ", ".join(f"`{op}` {1e3 * time:.2f}" for op, time in fallbacks.most_common())
        print(f"| {name} | {len(report.breaks)} | {1e3 * step:.1f} | {listed} |", flush=True)


if __name__ == "__main__":
    main()
