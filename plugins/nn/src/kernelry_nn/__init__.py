"""Transformer kernels, layers, optimisers and GPT training for kernelry."""
