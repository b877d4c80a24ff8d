import dataclasses

import pytest

import kernelry as kr
import kernelry_portable as kp

pytestmark = pytest.mark.parametrize("gpu_backend", ["opencl"], indirect=True)

SHADER = kp.Shader(
    "kernel void run(global int *result) { result[0] = ANSWER; }",
    (kp.Binding("result", kr.int32, writable=True),),
    options=("-DANSWER=42",),
)


def result_of(backend, program):
    meta = kr.Meta((), kr.int32)
    result = backend.empty(meta)
    program.prepare((), (1,))(result)
    value = backend.download(result, meta)
    backend.release(result)
    return value


def test_a_program_takes_build_options_and_is_rebuilt_from_its_binary(gpu_backend):
    backend = kr.find_backend(gpu_backend)
    binary = backend.program(SHADER).binary
    described = dataclasses.replace(SHADER, source="")
    assert result_of(backend, backend.program_from_binary(described, binary)) == 42
    with pytest.raises(kr.BackendError):
        backend.program_from_binary(described, b"not a binary")


def test_a_later_start_compiles_no_source_unless_the_cache_is_useless(
    gpu_backend, tmp_path, monkeypatch
):
    from kernelry_opencl.program import OpenCLProgram

    factory, construct, from_source = (
        kr.find_backend_factory(gpu_backend),
        OpenCLProgram.__init__,
        [],
    )

    def spy(program, backend, shader, binary=None):
        from_source.append(binary is None)
        construct(program, backend, shader, binary)

    def compiles_source(**changes):
        from_source.clear()
        backend = factory()
        vars(backend).update(changes)
        assert result_of(backend, backend.program(SHADER)) == 42
        backend.close()
        return any(from_source)

    monkeypatch.setenv("KERNELRY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(OpenCLProgram, "__init__", spy)
    assert compiles_source()
    assert not compiles_source()
    [entry] = (tmp_path / "opencl").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compiles_source()
    assert not compiles_source()
    assert compiles_source(driver_version="newer")


def test_a_missing_entry_point_is_named(gpu_backend):
    program = kr.find_backend(gpu_backend).program(dataclasses.replace(SHADER, entry="walk"))
    with pytest.raises(kr.BackendError, match="entry point 'walk'"):
        program.prepare((), (1,))


def test_a_change_to_an_included_header_is_seen(gpu_backend, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELRY_CACHE_DIR", str(tmp_path))
    backend, header = kr.find_backend(gpu_backend), tmp_path / "answer.h"
    source = f'#include "{header.as_posix()}"\n{SHADER.source}'
    for answer in (1, 2):
        header.write_text(f"#define ANSWER {answer}\n")
        program = backend.compile_shader(dataclasses.replace(SHADER, source=source, options=()))
        assert result_of(backend, program) == answer
        assert not (tmp_path / "opencl").exists()
