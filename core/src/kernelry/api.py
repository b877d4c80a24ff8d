"""What `kernelry` offers from its first use. The array functions are each family's `__all__`."""

from kernelry import authoring as authoring, dtypes as dtypes, random as random
from kernelry.array.convolution import *
from kernelry.array.creation import *
from kernelry.array.data_types import *
from kernelry.array.detection import *
from kernelry.array.elementwise import *
from kernelry.array.image import *
from kernelry.array.indexing import *
from kernelry.array.matmul import *
from kernelry.array.namespace import *
from kernelry.array.normalization import *
from kernelry.array.pooling import *
from kernelry.array.reduction import *
from kernelry.array.scan import *
from kernelry.array.search import *
from kernelry.array.shape import *
from kernelry.array.slicing import *
from kernelry.array.spectral import *
from kernelry.backend import Backend as Backend, Span as Span, Timer as Timer, Usage as Usage
from kernelry.call import KernelCall as KernelCall, Sized as Sized
from kernelry.dtypes import (
    DType as DType,
    DTypeLike as DTypeLike,
    bool as bool,
    complex64 as complex64,
    complex128 as complex128,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from kernelry.engine.by_name import (
    Explanation as Explanation,
    explain as explain,
    infer as infer,
    run_kernel as run_kernel,
)
from kernelry.engine.candidates import Candidate as Candidate
from kernelry.engine.context import varying_shapes as varying_shapes
from kernelry.engine.conversion import (
    asarray as asarray,
    from_dlpack as from_dlpack,
    from_native as from_native,
)
from kernelry.engine.scopes import (
    MemoryInfo as MemoryInfo,
    dispose as dispose,
    keep as keep,
    memory as memory,
    reset_peak_memory as reset_peak_memory,
    synchronize as synchronize,
    tidy as tidy,
)
from kernelry.engine.selection import (
    Settings as Settings,
    close_backend as close_backend,
    fallback as fallback,
    find_backend as find_backend,
    find_backend_factory as find_backend_factory,
    get_backend as get_backend,
    ready as ready,
    remove_backend as remove_backend,
    reset as reset,
    set_backend as set_backend,
    settings as settings,
    use_backend as use_backend,
)
from kernelry.engine.tensor import Tensor as Tensor, Variable as Variable
from kernelry.errors import (
    BackendError as BackendError,
    DebugError as DebugError,
    Declined as Declined,
    DisposedError as DisposedError,
    DTypeError as DTypeError,
    FallbackWarning as FallbackWarning,
    GradientError as GradientError,
    GradientWarning as GradientWarning,
    IndexingError as IndexingError,
    InvalidArgumentError as InvalidArgumentError,
    KernelryError as KernelryError,
    LimitError as LimitError,
    MissingKernelError as MissingKernelError,
    OutOfMemoryError as OutOfMemoryError,
    PluginWarning as PluginWarning,
    RecordingError as RecordingError,
    RecordingWarning as RecordingWarning,
    RegistryError as RegistryError,
)
from kernelry.interrupts import uninterrupted as uninterrupted
from kernelry.meta import Index as Index, IndexLimit as IndexLimit, Meta as Meta
from kernelry.record import (
    CustomGradient as CustomGradient,
    Program as Program,
    Record as Record,
    Step as Step,
)
from kernelry.registry.declarations import (
    composite as composite,
    declare as declare,
    gradient as gradient,
    kernel as kernel,
    rule as rule,
    spec as spec,
)
from kernelry.registry.discovery import Plugin as Plugin
from kernelry.registry.entries import (
    BackendConfig as BackendConfig,
    KernelConfig as KernelConfig,
    Registration as Registration,
)
from kernelry.registry.functions import (
    adopt_registrations as adopt_registrations,
    backends as backends,
    copy_registered_kernels as copy_registered_kernels,
    get_composite as get_composite,
    get_gradient as get_gradient,
    get_kernel as get_kernel,
    get_rule as get_rule,
    get_spec as get_spec,
    kernel_candidates as kernel_candidates,
    kernel_specs as kernel_specs,
    kernels_for_backend as kernels_for_backend,
    own_registrations as own_registrations,
    register_backend as register_backend,
    register_composite as register_composite,
    register_dtype as register_dtype,
    register_gradient as register_gradient,
    register_kernel as register_kernel,
    register_rule as register_rule,
    unregister_kernel as unregister_kernel,
)
from kernelry.registry.hooks import hookimpl as hookimpl, hookspec as hookspec
from kernelry.registry.interface import Registry as Registry
from kernelry.registry.loader import (
    call_hook as call_hook,
    configure_plugins as configure_plugins,
    plugins as plugins,
)
from kernelry.specification import Inferred as Inferred, Spec as Spec
from kernelry.specs.geometry import Geometry as Geometry
from kernelry.specs.image import Resampling as Resampling
from kernelry.transforms.recording.rewriting import Node as Node
from kernelry.transforms.stack import Interpreter as Interpreter
from kernelry.trees import register_container as register_container
