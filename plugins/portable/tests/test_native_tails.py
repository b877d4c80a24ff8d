"""`kr.jit` hands the elementwise work after a raw shader to the shader, if it offers that."""

import numpy as np
import pytest

import kernelry as kr
import kernelry_portable as kp

ELEMENTS = "".join(f"float element{k} = -x[4 * index + {k}];" for k in range(4))
TYPES = {kr.float32: "float", kr.int32: "int", kr.uint32: "uint"}
STORES = "".join(f"y[4 * index + {k}] = element{k};" for k in range(4))


@pytest.fixture
def negation(need_backend, own_kernels):
    """Makes Neg a raw shader on opencl. Gives a list in which to put text that breaks its tails."""
    damage = []

    def plan(call):
        def launches(name, outputs, helpers, body):
            bindings = (kp.Binding("x", kr.float32), *outputs)
            parameters = ", ".join(f"global {TYPES[each.dtype]} *{each.name}" for each in bindings)
            source = (
                f"{helpers} kernel void run({parameters})"
                f" {{ int index = get_global_id(0); {ELEMENTS} {body} }}"
            )
            program = call.backend.program(kp.Shader(source, bindings, name=name))
            launch = program.prepare((), (call.output.size // 4,))
            return kp.Launches((kp.Step(launch, tuple(range(len(bindings)))),))

        def with_tail(name, listing):
            buffers = [
                kp.Binding(b.name, np.dtype(b.element), b.is_written) for b in listing.buffers
            ]
            return launches(f"Neg+{name}", buffers, listing.helpers, listing.body + "".join(damage))

        plain = launches("Neg", [kp.Binding("y", kr.float32, True)], "", STORES)
        return plain._replace(with_tail=with_tail)

    kr.register_kernel("Neg", need_backend("opencl"), kp.NativeKernel(plan))
    with kr.use_backend("opencl"):
        yield damage


def layers(x, bias):
    negative = -x
    x = negative * 2 + bias
    for _ in range(2):
        x = -x * x
    return negative, x


def launches_of_layers():
    x, bias = np.arange(24, dtype=np.float32).reshape(4, 6) / 8, np.arange(6, dtype=np.float32)
    profile = kr.profile(lambda: kr.jit(layers)(x, bias))
    for got, expected in zip(profile.result, layers(x, bias), strict=True):
        np.testing.assert_array_equal(got.numpy(), expected)
    return [event.kernel for event in profile.kernels]


def test_the_work_after_a_raw_shader_runs_inside_it(negation):
    assert launches_of_layers() == ["Neg+Multiply+Add", "Neg+Multiply", "Neg+Multiply"]


def test_a_tail_that_does_not_compile_runs_on_its_own(negation):
    negation.append("not OpenCL")
    assert launches_of_layers() == ["Neg", "Multiply", "Add", *["Neg", "Multiply"] * 2]


def test_a_tail_reads_and_writes_short_and_long_elements_as_words(negation):
    def mixed(x, mask, offsets):
        negative = -x
        return (negative < -3) & mask, kr.astype(negative, kr.int64) + offsets

    x, offsets = np.arange(12, dtype=np.float32), np.arange(12) << 40
    profile = kr.profile(lambda: kr.jit(mixed)(x, x % 2 == 0, offsets))
    np.testing.assert_array_equal(profile.result[0], (x > 3) & (x % 2 == 0))
    np.testing.assert_array_equal(profile.result[1], offsets - np.arange(12))
    assert len(profile.kernels) == 1


def test_a_bias_that_is_worked_out_after_the_kernel_still_joins_its_tail(negation):
    def layer(x, bias):
        negative, shift = -x, kr.tanh(kr.exp(bias))
        biased, other = negative + shift, kr.cumulative_sum(bias)
        return biased, shift, other * shift

    x, bias = np.ones((4096, 128), np.float32), np.linspace(-1, 1, 128, dtype=np.float32)
    profile = kr.profile(lambda: kr.jit(layer)(x, bias))
    shift = np.tanh(np.exp(bias))
    for got, expected in zip(
        profile.result, (shift - x, shift, bias.cumsum() * shift), strict=True
    ):
        np.testing.assert_allclose(got.numpy(), expected, atol=1e-4)
    assert [event.kernel for event in profile.kernels][:2] == ["Exp+Tanh", "Neg+Add"]
