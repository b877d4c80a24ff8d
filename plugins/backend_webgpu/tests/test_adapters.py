from types import SimpleNamespace

import pytest

import kernelry as kr

pytestmark = pytest.mark.parametrize("gpu_backend", ["webgpu"], indirect=True)


@pytest.mark.parametrize("usage", ["COPY_SRC", "COPY_SRC|STORAGE"])
def test_a_buffer_is_wrapped_only_while_it_is_neither_mapped_nor_destroyed(gpu_backend, usage):
    backend, meta = kr.find_backend(gpu_backend), kr.Meta((4,), kr.uint32)
    native = backend.device.create_buffer(size=16, usage=usage, mapped_at_creation=True)
    native.write_mapped(bytes([7, 0, 0, 0] * 4))
    with pytest.raises(kr.InvalidArgumentError, match="neither mapped nor destroyed"):
        backend.wrap(native, meta)
    native.unmap()
    wrapped = backend.wrap(native, meta)
    native.destroy()
    with pytest.raises(kr.InvalidArgumentError, match="neither mapped nor destroyed"):
        backend.wrap(native, meta)
    assert backend.download(wrapped, meta).tolist() == [7] * 4
    backend.release(wrapped)


def test_vulkan_comes_before_direct3d_and_opengl_not_at_all(gpu_backend, monkeypatch):
    from kernelry_webgpu import driver

    found = [SimpleNamespace(info={"backend_type": api}) for api in ("OpenGL", "D3D12", "Vulkan")]
    monkeypatch.setattr(driver.wgpu.gpu, "enumerate_adapters_sync", lambda: found)
    assert driver.list_adapters.__wrapped__() == [found[2], found[1]]


def test_groups_on_metal_are_held_to_what_every_shader_can_have(gpu_backend, monkeypatch):
    from kernelry_webgpu import backend as module

    real = module.list_adapters()[0]
    metal = SimpleNamespace(
        info={**real.info, "backend_type": "Metal"},
        features=real.features,
        request_device_sync=real.request_device_sync,
    )
    monkeypatch.setattr(module, "list_adapters", lambda: [metal])
    backend = module.WebGPUBackend()
    backend.close()
    assert backend.limits.group_size == 256
