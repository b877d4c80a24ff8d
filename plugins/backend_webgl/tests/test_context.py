import moderngl
import numpy as np
import pytest

import kernelry as kr
from kernelry_webgl.context import open_context

pytestmark = pytest.mark.parametrize("gpu_backend", ["opengl", "webgl"], indirect=True)


def test_the_users_own_context_stays_current(gpu_backend):
    own, _, _ = open_context(330, None)
    with own.current():
        buffer = own.gl.buffer(b"mine")
        assert kr.asarray([1.0, 2.0]).numpy().tolist() == [1, 2]
        kr.find_backend_factory(gpu_backend)().close()
        buffer.write(b"kept")
        assert buffer.read() == b"kept"
    own.close()


def test_a_native_object_is_read_inside_current(gpu_backend):
    x = kr.asarray([1.0, 2.0, 3.0, 4.0])
    with kr.find_backend(gpu_backend).current():
        native = x.native()
        assert isinstance(native, moderngl.Buffer | moderngl.Texture)
        assert np.frombuffer(native.read(), np.float32).tolist() == [1, 2, 3, 4]


def test_an_error_that_gl_keeps_quiet_about_is_raised(gpu_backend):
    backend = kr.find_backend(gpu_backend)
    with pytest.raises(kr.BackendError, match="GL_INVALID_ENUM"), backend.current() as gl:
        gl.enable_direct(0xDEAD)
    assert kr.asarray([1.0]).numpy().tolist() == [1]
