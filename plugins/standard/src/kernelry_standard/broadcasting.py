"""The gradient of broadcasting."""

import kernelry as kr


def unbroadcast(dy: kr.Tensor, meta: kr.Meta) -> kr.Tensor:
    """Turn a gradient of a broadcast, promoted value into that of the original, `meta`.

    >>> unbroadcast(kr.ones((2, 3)), kr.Meta((3,), kr.float32)).numpy().tolist()
    [2.0, 2.0, 2.0]
    """
    if dy.shape != meta.shape:
        padded = (1,) * (dy.ndim - meta.ndim) + meta.shape
        axes = tuple(axis for axis, size in enumerate(padded) if size != dy.shape[axis])
        dy = kr.reshape(kr.sum(dy, axis=axes) if axes else dy, meta.shape)
    return dy if dy.dtype == meta.dtype else kr.run_kernel("Cast", [dy], {"dtype": meta.dtype})
