"""The errors of graphs, model files and the pool."""

import kernelry as kr


class GraphError(kr.InvalidArgumentError):
    """A graph, an op or a feed is not valid."""


class ModelFileError(GraphError):
    """A model file is missing, damaged or of another format."""


class UnsupportedOpsError(GraphError):
    """A graph has ops without a mapping; `ops` holds all their types, sorted."""

    def __init__(self, message: str, ops: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.ops = ops


class PoolError(kr.KernelryError):
    """An inference pool cannot serve a request."""


class PoolClosedError(PoolError):
    """The pool was closed."""


class QueueFullError(PoolError):
    """As many requests are waiting as the pool allows."""


class RequestTimeoutError(PoolError, TimeoutError):
    """A request was not answered within its time-out."""


class WorkerError(PoolError):
    """A worker died or could not be started."""
