"""Tokens a second from the decoder bundle of `examples/export_decoder.py`, beside llama.cpp.

    pip install torchao gguf
    python benchmarks/decoding.py [--llama-cpp FOLDER]    # which has llama-bench and llama-quantize

Both read a prompt of 512 tokens into an empty cache, and write 128 tokens from an empty cache, as
`llama-bench` does. They take turns, and the medians are shown. With 8 bits, ours has a scale for
each row and llama.cpp's Q8_0 one for 32 weights. With 4 bits, ours has a scale and a zero for 64
weights and Q4_0 a scale for 32, and both keep 8 bits in the last layer.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import remelt.runtime

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import export_decoder

PROMPT, REPLY = 512, 128
KINDS = {"f32": "F32", "int8": "Q8_0", "int4": "Q4_0"}


def build(kind):
    name = export_decoder.MODEL
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if kind != "f32":
        from torchao import quantization
        from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

        narrow = PrototypeInt4WeightOnlyConfig(group_size=64, set_inductor_config=False)
        wide = quantization.Int8WeightOnlyConfig(set_inductor_config=False)
        quantization.quantize_(model.model, narrow if kind == "int4" else wide)
        quantization.quantize_(model.lm_head, wide)
    return model


def write_gguf(model, path):
    """Enough for timing: it has no vocabulary, and its heads are not permuted as for text."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def ours(decoder):
    """Tokens a second, for the prompt and for the reply."""
    rates = []
    for length, calls in ((PROMPT, 1), (1, REPLY)):
        tokens = torch.randint(1000, (1, length))
        decoder.length.zero_()
        decoder(tokens)
        decoder.length.zero_()
        start = time.perf_counter()
        for _ in range(calls):
            decoder(tokens)
        rates.append(length * calls / (time.perf_counter() - start))
    return rates


def theirs(folder, path):
    sizes = f"-p {PROMPT} -n {REPLY} -r 1 -t {torch.get_num_threads()} -o json".split()
    command = [folder / "llama-bench", "-m", path, *sizes]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return [row["avg_ts"] for row in json.loads(done.stdout)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bundle, whole, narrow = (Path(scratch, x) for x in ("a.remelt", "f32.gguf", "a.gguf"))
        if options.llama_cpp:
            write_gguf(build("f32"), whole)
        for kind in options.kinds:
            export_decoder.export(build(kind), bundle)
            decoder, samples = remelt.runtime.load(bundle), {"remelt": [], "llama.cpp": []}
            if options.llama_cpp:
                command = [options.llama_cpp / "llama-quantize", whole, narrow, KINDS[kind]]
                subprocess.run(command, capture_output=True, check=True)
            for _ in range(options.rounds):
                samples["remelt"].append(ours(decoder))
                if options.llama_cpp:
                    samples["llama.cpp"].append(theirs(options.llama_cpp, narrow))
            for name, rates in samples.items():
                if rates:
                    prompt, reply = map(statistics.median, zip(*rates, strict=True))
                    print(
                        f"{kind:5}{name:10} prompt {prompt:7.0f}   reply {reply:6.1f}", flush=True
                    )


if __name__ == "__main__":
    main()
