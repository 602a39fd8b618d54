"""LoRA. PEFT places the adapters and saves them; the engine gives each client its own values."""

import warnings
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Model
from fedpriv.training.pretrained import public_name


def add_adapters(model: Any, settings: Model, new_names: set[str]) -> Any:
    """Layers that the checkpoint lacks are trained in full: nobody could recreate their values."""
    # PEFT takes a second to import, which other ways of tuning need not wait for.
    from peft import LoraConfig, get_peft_model
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    for target in settings.lora_targets or ():
        _check_target(model, target)
    usual = USUAL_TARGETS.get(model.config.model_type, "all-linear")
    rank = settings.lora_rank or 8
    config = LoraConfig(
        task_type="CAUSAL_LM" if settings.task == "causal-lm" else "SEQ_CLS",
        r=rank,
        lora_alpha=settings.lora_alpha or 2 * rank,
        target_modules=list(settings.lora_targets) if settings.lora_targets else usual,
        modules_to_save=sorted({name.rpartition(".")[0] for name in new_names}) or None,
    )
    with warnings.catch_warnings():
        # PEFT works out for itself that GPT-2 stores its weights transposed, and says so.
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        try:
            adapted = get_peft_model(model, config)
        except ValueError as error:
            raise FedprivError(f"model.lora_targets does not suit the model: {error}") from error
    if settings.lora_freeze_a:
        for name, parameter in adapted.named_parameters():
            if ".lora_A." in name:
                parameter.requires_grad_(False)
    return adapted


def _check_target(model: Any, target: str) -> None:
    """PEFT passes over a misspelt name if another one matches."""
    layers = dict(model.named_modules())
    matches = [layer for name, layer in layers.items() if f".{name}".endswith(f".{target}")]
    if not matches:
        linear = [name for name, m in layers.items() if type(m).__name__ in ("Linear", "Conv1D")]
        choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
        raise FedprivError(
            f'model.lora_targets names "{target}", but the model has no such layer. '
            f"Its linear layers are: {choices}."
        )
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    if last is not None and last.weight is first.weight and {first, last} & {*matches}:
        raise FedprivError(
            f'model.lora_targets names "{target}", whose weights are both the embedding and the '
            'output layer, so its adapter could not be merged. Leave it out, or set tune = "full".'
        )


def save_adapters(adapted: Any, base_name: str, folder: Path) -> None:
    """PEFT's two files. Its own saving would add a model card with the base model's local path."""
    from peft import get_peft_model_state_dict

    config = adapted.peft_config["default"]
    config.base_model_name_or_path, config.inference_mode = public_name(base_name), True
    config.save_pretrained(folder)
    state = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    tensors = {name: value.cpu().contiguous().clone() for name, value in state.items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
