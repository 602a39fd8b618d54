"""The jobs that every contender runs, on the same rows."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

LEARNING_RATE, CLIP_NORM, NOISE_MULTIPLIER, LORA_RANK, LORA_ALPHA = 5e-4, 1.0, 1.0, 8, 16


@dataclass(frozen=True)
class Workload:
    """`microbatch` is the number of rows that a length-sorted peer takes at once."""

    model: str
    classes: int | None
    lora_targets: tuple[str, ...] | None
    data: str
    max_length: int
    batch: int
    microbatch: int
    steps: int


WORKLOADS = {
    "gpt2-lora": Workload("distilgpt2", None, ("c_attn", "c_proj"), "ag_news", 64, 16, 4, 3),
    "albert-full": Workload("albert-base-v2", 2, None, "imdb", 512, 16, 1, 1),
    "minilm-lora": Workload(
        "sentence-transformers/all-MiniLM-L6-v2", 4, ("query", "value"), "ag_news", 128, 256, 16, 1
    ),
    # The engine was not tuned on these two.
    "distilbert-full": Workload(
        "distilbert/distilbert-base-uncased", 4, None, "ag_news", 128, 32, 8, 1
    ),
    "smollm-lora": Workload(
        "HuggingFaceTB/SmolLM2-135M-Instruct", None, ("q_proj", "v_proj"), "imdb", 1024, 4, 1, 1
    ),
}

Row = tuple[list[int], int]


def read_columns(data: str, count: int | None = None) -> dict[str, list]:
    """Shuffled training rows from `$FEDPRIV_DATA/NAME`, or else from the Hub."""
    import datasets

    folder = os.environ.get("FEDPRIV_DATA")
    hub = {"imdb": "stanfordnlp/imdb", "ag_news": "fancyzhx/ag_news"}
    if not folder and data not in hub:
        sys.exit(f"Set FEDPRIV_DATA to a folder that holds {data}.")
    source = str(Path(folder, data)) if folder else hub[data]
    return datasets.load_dataset(source, split="train").shuffle(seed=0)[:count]


def write_batches(workload: Workload, steps: int, path: Path) -> None:
    from fedpriv.data.tokenising import load_tokenizer

    columns = read_columns(workload.data, steps * workload.batch)
    encoded = load_tokenizer(workload.model)(
        columns["text"], truncation=True, max_length=workload.max_length
    )
    rows = list(zip(encoded["input_ids"], columns["label"], strict=True))
    path.write_text(json.dumps([rows[i::steps] for i in range(steps)]))


def read_batches(path: str) -> tuple[list[Row], list[list[Row]]]:
    """A small batch to warm up on, and the batches to time."""
    batches = json.loads(Path(path).read_text())
    return [(ids[:16], label) for ids, label in batches[0][:2]], batches


if __name__ == "__main__":
    write_batches(WORKLOADS[sys.argv[1]], int(sys.argv[2]), Path(sys.argv[3]))
