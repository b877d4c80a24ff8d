"""From a kernel call to launches: plans, tracing, and fitting programs to a device's limits."""
