"""A peer on a workload: `python -m benchmarks.training.peers NAME ROWS PEER [sorted]`.

This does not import fedpriv, since Opake runs in an environment of its own.
"""

import sys
import time

import peft
import torch
import transformers
from torch.nn import functional

from benchmarks.measure import report
from benchmarks.training import workloads
from benchmarks.training.workloads import CLIP_NORM, LEARNING_RATE, NOISE_MULTIPLIER


def load(workload):
    """In training mode, with every dropout rate at zero."""
    config = transformers.AutoConfig.from_pretrained(workload.model, use_cache=False)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    kind = transformers.AutoModelForCausalLM
    if workload.classes:
        kind, config.num_labels = transformers.AutoModelForSequenceClassification, workload.classes
    model = kind.from_pretrained(workload.model, config=config, dtype=torch.float32)
    if workload.lora_targets:
        lora = peft.LoraConfig(
            task_type="SEQ_CLS" if workload.classes else "CAUSAL_LM",
            r=workloads.LORA_RANK,
            lora_alpha=workloads.LORA_ALPHA,
            target_modules=list(workload.lora_targets),
        )
        model = peft.get_peft_model(model, lora)
    return model.train()


def padded(rows):
    """To the longest of these rows, and no further."""
    lengths = torch.tensor([len(ids) for ids, _ in rows])
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids, _ in rows], batch_first=True)
    mask = (torch.arange(ids.shape[1]) < lengths[:, None]).long()
    return ids, mask, torch.tensor([label for _, label in rows])


def row_losses(call, ids, mask, labels):
    # Opacus needs position ids for each row.
    positions = torch.arange(ids.shape[1]).repeat(len(ids), 1)
    logits = call(input_ids=ids, attention_mask=mask, position_ids=positions).logits
    if logits.ndim == 2:
        return functional.cross_entropy(logits, labels, reduction="none")
    targets = ids.roll(-1, 1).flatten()
    losses = functional.cross_entropy(logits.flatten(0, 1), targets, reduction="none")
    return (losses.view_as(ids)[:, :-1] * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)


def adamw(model):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable, LEARNING_RATE, weight_decay=0.0, fused=True)


def plain(model, workload):
    optimizer = adamw(model)

    def step(parts):
        for part in parts:
            (row_losses(model, *part).sum() / workload.batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def opacus(model, workload, ghost=False):
    from opacus import GradSampleModule
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

    if ghost:
        model = GradSampleModuleFastGradientClipping(model, max_grad_norm=CLIP_NORM, strict=False)
    else:
        model = GradSampleModule(model, strict=False)
    optimizer = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(
        adamw(model),
        noise_multiplier=NOISE_MULTIPLIER,
        max_grad_norm=CLIP_NORM,
        expected_batch_size=workload.batch,
    )

    def step(parts):
        for part in parts:
            losses = row_losses(model, *part)
            (
                DPTensorFastGradientClipping(model, optimizer, losses) if ghost else losses.mean()
            ).backward()
            optimizer.signal_skip_step(part is not parts[-1])
            optimizer.step()
            optimizer.zero_grad()

    return step


def opake(model, workload):
    from opake.dpsgd.clipping import clipped_grad
    from opake.dpsgd.noise import gaussian_noise
    from opake.patches import apply_model_patches, apply_runtime_patches
    from opake.random import key

    apply_runtime_patches()
    if not workload.classes:
        apply_model_patches(model)
    optimizer = adamw(model)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def loss(values, *row):
        def call(**inputs):
            if workload.classes:
                # Opake has no patches for encoders. A finished mask gets them through vmap.
                inputs["attention_mask"] = inputs["attention_mask"].bool()[:, None, None]
            return torch.func.functional_call(model, values, (), inputs)

        return row_losses(call, *(tensor[None] for tensor in row))[0]

    gradient, clip_state = clipped_grad(
        loss, clipping_norm=CLIP_NORM, batch_argnums=(1, 2, 3), normalize_by=workload.batch
    )
    add_noise, noise_state = gaussian_noise(noise_multiplier=NOISE_MULTIPLIER, key=key(0))

    def step(parts):
        nonlocal noise_state
        values, total = {name: p.detach() for name, p in trainable.items()}, None
        for part in parts:
            clipped, _ = gradient(values, *part, state=clip_state)
            if total is None:
                total = clipped
            else:
                for name, tensor in total.pytree.items():
                    tensor += clipped.pytree[name]
        noised, noise_state = add_noise(total, noise_state)
        for name, parameter in trainable.items():
            parameter.grad = noised.pytree[name]
        optimizer.step()
        optimizer.zero_grad()

    return step


PEERS = {
    "plain": plain,
    "opacus": opacus,
    "opacus-ghost": lambda model, workload: opacus(model, workload, ghost=True),
    "opake": opake,
}


def main(name, path, peer, by_length=None):
    workload = workloads.WORKLOADS[name]
    step = PEERS[peer](load(workload), workload)
    warm_up, batches = workloads.read_batches(path)
    step([padded(warm_up)])
    start, size = time.perf_counter(), workload.microbatch if by_length else workload.batch
    for batch in batches:
        rows = sorted(batch, key=lambda row: -len(row[0]))
        step([padded(rows[i : i + size]) for i in range(0, len(rows), size)])
    report(rate=sum(map(len, batches)) / (time.perf_counter() - start))


if __name__ == "__main__":
    main(*sys.argv[1:])
