"""Raw OpenCL C for a built-in kernel, which still runs the calls that this one declines."""

import kernelry as kr
import kernelry_portable as kp

_THREADS = 64

SHADER = kp.Shader(
    """kernel void run(global const float *x, global float *y, int size, float alpha) {
        int i = get_global_id(0);
        if (i < size) y[i] = x[i] < 0 ? alpha * x[i] : x[i];
    }""",
    bindings=(kp.Binding("x", kr.float32), kp.Binding("y", kr.float32, writable=True)),
    scalars=(kp.Scalar("size", kr.int32), kp.Scalar("alpha", kr.float32)),
    group_shape=(_THREADS, 1, 1),
    name="leaky_relu",
)


def supports(call: kr.KernelCall) -> bool | str:
    if call.output.dtype != kr.float32:
        return "the shader is for float32"
    if call.output.nbytes > min(call.backend.limits.binding_bytes, 2**32):
        return "the tensor is too large for one launch"
    return True


@kr.kernel("LeakyRelu", "opencl", supports=supports, override=True)
@kp.NativeKernel
def leaky_relu(call: kr.KernelCall) -> kp.Launches:
    size = call.output.size
    groups = (size + _THREADS - 1) // _THREADS
    return kp.single_launch(call, SHADER, scalars=(size, call.attrs["alpha"]), grid=(groups,))
