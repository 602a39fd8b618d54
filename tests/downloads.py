"""Fetch the real models that the tests use, so that the tests themselves need no network."""

from huggingface_hub import snapshot_download, try_to_load_from_cache

MODELS = (
    "intfloat/e5-small-v2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google/bert_uncased_L-2_H-128_A-2",
)

if __name__ == "__main__":
    for name in MODELS:
        wanted = ["*.json", "*.txt", "model.safetensors"]
        needed = ("config.json", "vocab.txt", "model.safetensors")
        if not all(isinstance(try_to_load_from_cache(name, file), str) for file in needed):
            snapshot_download(name, allow_patterns=wanted, ignore_patterns=["onnx/*", "openvino/*"])
