"""What `kernelry` offers that a first call doesn't need: it is imported when asked for."""

from kernelry import fft as fft
from kernelry.observers.debugging import debug as debug
from kernelry.observers.profiling import (
    KernelEvent as KernelEvent,
    Profile as Profile,
    Timing as Timing,
    profile as profile,
    time as time,
)
from kernelry.transforms.autodiff import grad as grad, value_and_grad as value_and_grad, vjp as vjp
from kernelry.transforms.forward import jvp as jvp
from kernelry.transforms.gradient_control import (
    checkpoint as checkpoint,
    custom_gradient as custom_gradient,
    stop_gradient as stop_gradient,
)
from kernelry.transforms.jacobians import hessian as hessian, jacobian as jacobian
from kernelry.transforms.mapping import vmap as vmap
from kernelry.transforms.recording.jitted import jit as jit
from kernelry.transforms.recording.prepared import prepare as prepare
from kernelry.transforms.recording.tracing import replay as replay, trace as trace
from kernelry.transforms.scanning.scan import scan as scan
