"""NumPyClients that fine-tune Hugging Face models."""
