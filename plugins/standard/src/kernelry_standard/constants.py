"""Numbers that a kernel's implementations and its gradient must agree on."""

SELU_SCALE = 1.0507009873554805
SELU_ALPHA = 1.6732632423543772
