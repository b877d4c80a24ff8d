"""Matrix products by Hopper's own instructions, as OpenCL C with inline PTX.

Importing this declares the kernel. None of it is documented behaviour of the driver, so every
program is checked against NumPy before its first use, and one that fails is passed over.
"""

from typing import Any

import kernelry as kr
import kernelry_portable as kp


@kp.NativeKernel
def tensor_core_product(call: kr.KernelCall) -> kp.Launches:
    from kernelry_opencl.tensor_cores.matmul import launches_for  # Every program loads this file.

    return launches_for(call)


def _forget_programs(backend: Any) -> None:
    from kernelry_opencl.tensor_cores.schedule import forget_programs

    forget_programs(backend)


kr.kernel("BatchMatMul", "opencl", supports=tensor_core_product.supports, dispose=_forget_programs)(
    tensor_core_product
)
