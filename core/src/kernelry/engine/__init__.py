"""The engine: tensors on devices, dispatch, gradients, recording and profiling."""
