"""Models on disk: our own checkpoints, Hugging Face's folders, and GGUF files."""
