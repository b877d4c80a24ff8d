import numpy as np
import pytest

import kernelry as kr
import kernelry_portable as kp

COLUMN_AND_ROW = kp.Shader(
    """#version 300 es
    precision highp float;
    layout(location = 0) out highp uint column;
    layout(location = 1) out highp uint row;
    void main() { column = uint(gl_FragCoord.x); row = uint(gl_FragCoord.y); }""",
    (kp.Binding("column", kr.uint32, writable=True), kp.Binding("row", kr.uint32, writable=True)),
)


@pytest.mark.parametrize("gpu_backend", ["webgl"], indirect=True)
@pytest.mark.parametrize("size", [9, 20000])
@pytest.mark.parametrize("spare", [1, 3])
def test_outputs_may_be_buffers_of_different_capacities(gpu_backend, size, spare):
    backend, meta = kr.find_backend(gpu_backend), kr.Meta((size,), kr.uint32)
    columns, rows = backend.allocate(4 * size * spare), backend.allocate(4 * size)
    backend.program(COLUMN_AND_ROW).prepare((), (size,))(columns, rows)
    expected = np.divmod(np.arange(size), backend.limits.texture_width)
    for buffer, values in zip((rows, columns), expected, strict=True):
        np.testing.assert_array_equal(backend.download(buffer, meta), values)
        backend.release(buffer)
