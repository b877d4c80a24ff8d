"""TensorFlow and TensorFlow.js graphs and an inference pool for kernelry."""
