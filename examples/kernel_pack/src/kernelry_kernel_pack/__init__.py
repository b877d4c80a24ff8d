"""Example kernels: `Snake`, `RowNorm`, and a `LeakyRelu` of its own for `opencl`."""
