"""Fine-tunes ResNet-50 to tell the direction of stripes, in eager and compiled, and compares."""

import torch
import transformers
from evidence import generated_kernels
from tqdm import tqdm

MODEL = "microsoft/resnet-50"
STEPS, BATCH, SIDE, DIRECTIONS = 10, 8, 128, 4
# With a faster body, eager's own losses differ by 2% between two layouts of the same weights.
BODY_RATE, HEAD_RATE = 2e-4, 5e-2


def load_model() -> torch.nn.Module:
    torch.manual_seed(0)  # for the new head
    model = transformers.AutoModelForImageClassification.from_pretrained(
        MODEL,
        num_labels=DIRECTIONS,
        problem_type="single_label_classification",
        ignore_mismatched_sizes=True,
    )
    return model.train()


def draw_batch() -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy stripes of any width."""
    labels, places = torch.arange(BATCH) % DIRECTIONS, torch.arange(SIDE)
    angles = (labels * torch.pi / DIRECTIONS).view(-1, 1, 1, 1)
    across = angles.cos() * places + angles.sin() * places[:, None]
    stripes = torch.sin(across * (0.2 + 0.4 * torch.rand_like(angles)))
    return stripes + 0.3 * torch.randn(BATCH, 3, SIDE, SIDE), labels


def train(model: torch.nn.Module, batches: list[tuple[torch.Tensor, torch.Tensor]]) -> list[float]:
    groups = [
        {"params": model.resnet.parameters(), "lr": BODY_RATE},
        {"params": model.classifier.parameters(), "lr": HEAD_RATE},
    ]
    optimizer, losses = torch.optim.SGD(groups, momentum=0.9), []
    for images, labels in tqdm(batches, unit="step"):
        loss = model(images, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(1)
    batches = [draw_batch() for _ in range(STEPS)]
    expected = train(load_model(), batches)
    with generated_kernels():
        losses = train(torch.compile(load_model(), backend="remelt", fullgraph=True), batches)

    print(f"{'step':>4}{'eager':>10}{'remelt':>10}")
    for step, (theirs, ours) in enumerate(zip(expected, losses, strict=True), 1):
        print(f"{step:4}{theirs:10.5f}{ours:10.5f}")
    # Rounding tips a few ReLUs the other way, and training then magnifies that.
    torch.testing.assert_close(losses, expected, rtol=1e-2, atol=0)
    assert losses[-1] < 0.8 * losses[0], "the model did not learn"


if __name__ == "__main__":
    main()
