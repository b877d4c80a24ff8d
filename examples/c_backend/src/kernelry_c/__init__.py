"""An example backend: portable kernels printed as C and built by the system's compiler."""
