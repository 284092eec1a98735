"""Fine-tunes distilgpt2 on Python's own manual, in eager and compiled, and compares the losses.

python examples/finetune.py              # a plain loop
python examples/finetune.py --trainer    # transformers.Trainer
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
import transformers
from evidence import generated_kernels
from tqdm import tqdm

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH, RATE = 10, 2, 64, 1e-4


def load_model() -> torch.nn.Module:
    # On a GPU, Remelt's random numbers differ from eager's, and so would the curves with dropout.
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False, **no_dropout)
    model.loss_type = "ForCausalLM"  # else it logs a warning in its forward, which ends the graph
    return model.train()


def load_rows() -> torch.Tensor:
    """Two batches of tokens, so that a few steps are several epochs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = " ".join(topics["exceptions"].split())
    tokens = tokenizer(text, return_tensors="pt").input_ids[0]
    return tokens[: 2 * BATCH * LENGTH].view(-1, LENGTH)


def train_in_a_loop(model: torch.nn.Module, rows: torch.Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    batches, losses = rows.split(BATCH), []
    for step in tqdm(range(STEPS), unit="step"):
        tokens = batches[step % len(batches)]
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train_with_trainer(model: torch.nn.Module, rows: torch.Tensor) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            learning_rate=RATE,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trainer", action="store_true", help="train with transformers.Trainer")
    train = train_with_trainer if parser.parse_args().trainer else train_in_a_loop
    rows = load_rows()
    expected = train(load_model(), rows)

    model = load_model()
    # In place, so that `Trainer` still sees the model's own class. Its `torch_compile_backend`
    # takes only the names on a list in Accelerate.
    model.compile(backend="remelt", fullgraph=True)
    with generated_kernels():
        losses = train(model, rows)

    print(f"{'step':>4}{'eager':>10}{'remelt':>10}")
    for step, (theirs, ours) in enumerate(zip(expected, losses, strict=True), 1):
        print(f"{step:4}{theirs:10.5f}{ours:10.5f}")
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    assert losses[-1] < losses[0] / 2, "the model did not learn"


if __name__ == "__main__":
    main()
