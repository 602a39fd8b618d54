"""Whether a site can run a model, and whether its copy is the coordinator's."""

import hashlib
from pathlib import Path

from transformers import AutoModel
from transformers.utils import cached_file

from fedpriv.data.tokenising import load_tokenizer
from fedpriv.training.pretrained import load_pretrained


def fetch_model(name: str) -> None:
    """Loads it once, as a run would. That fills the cache, and refuses pickles and remote code."""
    load_pretrained(AutoModel, name)
    load_tokenizer(name)


def weights_digest(name: str) -> str:
    """Frozen weights never travel, so two revisions of a model would otherwise mix unseen."""
    folder = Path(cached_file(name, "config.json", local_files_only=True)).parent
    digest = hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
