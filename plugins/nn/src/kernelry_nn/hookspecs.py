"""The hooks that this package calls."""

from typing import TYPE_CHECKING

import kernelry as kr

if TYPE_CHECKING:
    from kernelry_nn.families.family import Family


@kr.hookspec
def kernelry_nn_families(families: "dict[str, Family]") -> None:
    """Add a family of decoders under the `model_type` that its config.json has."""
