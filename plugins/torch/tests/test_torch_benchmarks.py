"""The rows of `kernelry bench` for PyTorch programs. Nothing here asserts a speed."""

import pytest

import kernelry as kr
from kernelry_conformance.bench import Suite
from kernelry_conformance.bench.timing import measure
from kernelry_torch_plugin.benchmarks.rows import add_rows


@pytest.mark.long
def test_a_backend_without_int64_skips_the_models_and_times_the_operator(need_backend):
    pytest.importorskip("torch")
    suite = Suite(small=True)
    add_rows(suite)
    with kr.use_backend(need_backend("webgl")):
        *models, operator = (measure(row.ours) for row in suite.rows)
    assert models and all("it has no int64" in each.skipped for each in models)
    assert operator.seconds, operator.error
