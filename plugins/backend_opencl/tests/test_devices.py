"""What drivers of other vendors do, played on the device at hand."""

import numpy as np
import pytest

import kernelry as kr

pytestmark = pytest.mark.parametrize("gpu_backend", ["opencl"], indirect=True)


@pytest.fixture
def cl(gpu_backend):
    from kernelry_opencl.driver import cl

    return cl


def test_a_device_before_opencl_1_2_is_refused_by_name(gpu_backend, cl, monkeypatch):
    monkeypatch.setattr(cl.Device, "version", "OpenCL 1.1 Mesa 22.3")
    with pytest.raises(kr.BackendError, match=r"has OpenCL 1\.1 Mesa 22\.3, and OpenCL 1\.2 is"):
        kr.find_backend_factory(gpu_backend)()


def test_a_device_that_is_out_of_resources_gets_the_pool_back(gpu_backend, cl, monkeypatch):
    backend, migrate = kr.find_backend_factory(gpu_backend)(), cl.enqueue_migrate_mem_objects
    backend.release(backend.allocate(1 << 20))

    class Refusal(cl.Error):
        code = cl.status_code.OUT_OF_RESOURCES

    def migrate_if_there_is_room(*arguments):
        usage = backend.usage()
        if usage.bytes + usage.pooled_bytes:
            raise Refusal
        migrate(*arguments)

    monkeypatch.setattr(cl, "enqueue_migrate_mem_objects", migrate_if_there_is_room)
    kept = backend.upload(np.ones(2, np.float32))
    with pytest.raises(kr.OutOfMemoryError, match="OUT_OF_RESOURCES"):
        backend.allocate(1 << 20)
    assert backend.download(kept, kr.Meta((2,), kr.float32)).tolist() == [1, 1]
    backend.close()
