"""Loading and saving Hugging Face models: float32, safetensors only, and no code from the Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers.utils import cached_file, logging

from fedpriv.data.tokenising import load_tokenizer
from fedpriv.errors import FedprivError

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


@contextmanager
def quietly() -> Iterator[None]:
    """No progress bars, and no report that a new classifier is new."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _is_at_hand(name: str, files: tuple[str, ...], *, offline: bool = True) -> bool:
    for file in files:
        try:
            if cached_file(name, file, local_files_only=offline):
                return True
        except OSError:
            continue
    return False


def load_with_new_names(kind: Any, name: str, **options: Any) -> tuple[Any, set[str]]:
    """The model, and the names of its parameters that did not come from the checkpoint."""
    cached = _is_at_hand(name, _WEIGHTS)
    # Asked for safetensors that a repository lacks, transformers would call a conversion service.
    if not cached and not _is_at_hand(name, _WEIGHTS, offline=False):
        raise FedprivError(
            f'Cannot find model.safetensors for "{name}". model.name must be a folder, or the id '
            "of a model on the Hugging Face Hub that this machine can reach or has cached. "
            "Pickled weights (pytorch_model.bin) are not loaded: convert them to safetensors."
        )
    try:
        with quietly():
            model, report = kind.from_pretrained(
                name,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=cached and _is_at_hand(name, _WEIGHTS[:1]),
                output_loading_info=True,
                **options,
            )
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).splitlines()[0]
        raise FedprivError(f'Cannot load "{name}" with {kind.__name__}: {reason}') from error
    new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    if lost := sorted(key for key in new if key.startswith(body) and "pooler" not in key):
        raise FedprivError(
            f'The weights of "{name}" do not fit its config.json: {lost[0]} is absent or has '
            "another shape, and would start from random values. Save or download the model again."
        )
    return model, new


def load_pretrained(kind: Any, name: str, **options: Any) -> Any:
    """`kind` is an Auto class. A model that is cached loads with no call to the Hub."""
    return load_with_new_names(kind, name, **options)[0]


def public_name(name: str) -> str:
    """A Hub id as it is, and of a folder only the last part."""
    return Path(name).resolve().name if Path(name).is_dir() else name


def save_pretrained(model: Any, name: str, folder: Path) -> None:
    """Saves `model` with the tokenizer of `name`, set to pad as the model expects."""
    tokenizer = load_tokenizer(name)
    if tokenizer.pad_token is None and getattr(model.config, "pad_token_id", None) is not None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(model.config.pad_token_id)
    for key, value in list(tokenizer.init_kwargs.items()):
        if key.endswith(("_file", "_path")) and isinstance(value, str):
            del tokenizer.init_kwargs[key]
    with quietly():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
