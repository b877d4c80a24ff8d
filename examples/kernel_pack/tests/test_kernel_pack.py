"""What the kit does not cover. The options in pyproject.toml add the kit to the same run."""

import kernelry as kr


def test_the_raw_shader_runs_float32_and_leaves_float16_to_the_built_in():
    with kr.use_backend("opencl"):
        assert kr.explain("LeakyRelu", [kr.ones(3)]).kind == "native"
        assert kr.explain("LeakyRelu", [kr.ones(3, dtype=kr.float16)]).kind == "portable"


def test_a_row_of_zeros_has_a_gradient_of_zero():
    gradient = kr.grad(lambda x: kr.sum(kr.run_kernel("RowNorm", [x])))
    assert gradient(kr.asarray([[0.0, 0.0], [0.0, -2.0]])).tolist() == [[0, 0], [0, -1]]
