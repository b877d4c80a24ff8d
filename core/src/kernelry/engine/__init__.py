"""The engine: tensors on devices, dispatch, gradients, and tracing on stand-ins."""
