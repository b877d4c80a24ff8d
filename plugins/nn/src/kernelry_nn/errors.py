"""The errors that training and generation raise for bad files."""

import kernelry as kr


class TextError(kr.InvalidArgumentError):
    """A text file, a file of conversations or a prompt cannot be used."""


class CheckpointError(kr.KernelryError):
    """A model folder is missing, damaged, in use, or cannot be written."""
