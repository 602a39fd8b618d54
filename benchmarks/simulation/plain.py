"""The peers' model and batches: transformers and PEFT, as their tutorials have them."""

import json
from functools import cache
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence


@cache
def read_job(folder):
    return json.loads(Path(folder, "job.json").read_text())


@cache
def load_model(folder):
    job = read_job(folder)
    if job.get("model.task") == "causal-lm":
        model, kind = (
            transformers.AutoModelForCausalLM.from_pretrained(job["model.name"]),
            "CAUSAL_LM",
        )
    else:
        classifier, kind = transformers.AutoModelForSequenceClassification, "SEQ_CLS"
        model = classifier.from_pretrained(job["model.name"], num_labels=job["classes"])
    if job["model.tune"] == "lora":
        import peft

        targets = job.get("model.lora_targets")
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets, task_type=kind)
        model = peft.get_peft_model(model, config)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout) and not job.get("model.dropout", True):
            layer.p = 0.0
    return model


def padded(rows):
    tokens = pad_sequence([torch.tensor(row) for row, _ in rows], batch_first=True)
    mask = torch.arange(tokens.shape[1]) < torch.tensor([len(row) for row, _ in rows])[:, None]
    return tokens, mask, torch.tensor([label for _, label in rows])


def loss_of(model, tokens, mask, labels):
    """Each batch is padded only to its own longest row."""
    width = int(mask.sum(1).max())
    tokens, mask = tokens[:, :width].long(), mask[:, :width].bool()
    if labels[0] < 0:
        labels = tokens.masked_fill(~mask, -100)
    return model(input_ids=tokens, attention_mask=mask, labels=labels.long()).loss
