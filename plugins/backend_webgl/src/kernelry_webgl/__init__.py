"""The WebGL-style fragment shader and OpenGL compute backends of kernelry."""
