"""Models on disk: our own checkpoints, and GPT-2 from Hugging Face."""
