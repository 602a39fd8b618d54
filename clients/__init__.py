"""NumPyClients that fine-tune Hugging Face models."""

from fedpriv.clients.huggingface import DPSGDClient, HuggingFaceClient
from fedpriv.clients.pool import ClientPool

__all__ = ["ClientPool", "DPSGDClient", "HuggingFaceClient"]
