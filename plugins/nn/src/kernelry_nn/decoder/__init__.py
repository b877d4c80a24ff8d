"""One decoder for today's language models."""
