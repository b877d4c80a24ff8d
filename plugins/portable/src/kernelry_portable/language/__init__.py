"""The kernel language: what a body calls while it is traced, and the IR that results."""
