"""Give a stock classifier's last layer inputs of a known spread, so that one rate suits any model.

What that layer reads differs tenfold in size between models, and is mostly a constant. Under LoRA
it shares a bound and a learning rate with the adapters, so it would learn nothing or drown them.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedpriv.data.tokenising import load_tokenizer
from fedpriv.training.head_features import ORDINARY_TEXTS, PROBE_TOKENS

SPREAD = 20.0  # How far an input lies from the centre: the layer's pace, against the adapters'.


@dataclass(frozen=True, eq=False)
class _Standardise:
    centre: Tensor
    gain: float

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return (inputs[0] - self.centre.to(inputs[0].device)) * self.gain


def standardise_last_layer(adapted: Any, name: str, *, freeze_hidden: bool) -> None:
    """Measures made-up public text. The model's predictions stay as they are.

    `freeze_hidden` leaves a classifier's hidden layer at its random start. It has many times the
    adapters' parameters, and noise would undo it.
    """
    seen: dict[Any, list[Tensor]] = {}  # The inputs of each new layer, in the order of their use.

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        seen.setdefault(layer, []).append(inputs[0].flatten(0, -2)[-1])

    tokenizer = load_tokenizer(name)
    longest = min(PROBE_TOKENS, tokenizer.model_max_length)
    with torch.no_grad(), ExitStack() as hooks:
        for path, layer in adapted.named_modules():
            if isinstance(layer, nn.Linear) and ".modules_to_save." in path:
                hooks.enter_context(layer.register_forward_pre_hook(note))
        for ids in tokenizer(list(ORDINARY_TEXTS), truncation=True, max_length=longest).input_ids:
            adapted.eval()(input_ids=torch.tensor([ids]))
        *hidden, last = seen
        inputs = torch.stack(seen[last])
        # Only a bias can take the centre up again when the model is saved.
        centre = inputs.mean(0) * (last.bias is not None)
        gain = SPREAD / max(float((inputs - centre).norm(dim=1).mean()), 1e-3)
        if last.bias is not None:
            last.bias += last.weight @ centre
        last.weight /= gain
    last.register_forward_pre_hook(_Standardise(centre, gain))
    for layer in hidden if freeze_hidden else ():
        layer.requires_grad_(False)


def fold_last_layer(adapted: nn.Module) -> None:
    """Moves the centre and the gain into the weights, which a stock model can then load."""
    for layer in adapted.modules():
        for key, hook in list(layer._forward_pre_hooks.items()):
            if isinstance(layer, nn.Linear) and isinstance(hook, _Standardise):
                del layer._forward_pre_hooks[key]
                layer.weight.data *= hook.gain
                if layer.bias is not None:
                    layer.bias.data -= layer.weight.data @ hook.centre.to(layer.weight.device)
