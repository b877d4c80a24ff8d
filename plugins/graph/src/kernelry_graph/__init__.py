"""TensorFlow and TensorFlow.js graphs and an inference pool for kernelry.

The names are imported when they are first used, since loading the plugin must not load protobuf.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kernelry_graph.errors import (
    GraphError,
    ModelFileError,
    PoolClosedError,
    PoolError,
    QueueFullError,
    RequestTimeoutError,
    UnsupportedOpsError,
    WorkerError,
)

if TYPE_CHECKING:
    from kernelry_graph.graph import Graph
    from kernelry_graph.mapping import OpTable
    from kernelry_graph.model import Model, load
    from kernelry_graph.operation import Operation, Output
    from kernelry_graph.ops import op_table
    from kernelry_graph.pool.inference_pool import InferencePool
    from kernelry_graph.pool.statistics import PoolStatistics
    from kernelry_graph.session import Session

__all__ = [
    "Graph",
    "GraphError",
    "InferencePool",
    "Model",
    "ModelFileError",
    "OpTable",
    "Operation",
    "Output",
    "PoolClosedError",
    "PoolError",
    "PoolStatistics",
    "QueueFullError",
    "RequestTimeoutError",
    "Session",
    "UnsupportedOpsError",
    "WorkerError",
    "load",
    "op_table",
]

_MODULES = {
    "Graph": "graph",
    "InferencePool": "pool.inference_pool",
    "Model": "model",
    "OpTable": "mapping",
    "Operation": "operation",
    "Output": "operation",
    "PoolStatistics": "pool.statistics",
    "Session": "session",
    "load": "model",
    "op_table": "ops",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
