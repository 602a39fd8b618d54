"""Private federated fine-tuning of Hugging Face models."""
