"""The shapes and dtypes that the families have in common."""

EVERY_RANK = [(), (7,), (2, 3), (2, 1, 3), (2, 3, 1, 2), (2, 1, 2, 3, 2), (2, 2, 1, 3, 2, 2)]
EMPTY = [(0,), (3, 0, 2)]
# One either side of the usual vector widths and workgroup sizes.
TILE_EDGES = [1, 3, 63, 65, 255, 256, 257, 1025]

FLOAT32 = ("float32",)
INT32 = ("int32",)
BOOL = ("bool",)
# Tuned kernels exist for these two.
TUNED_FLOATS = ("float32", "float16")
WORDS = ("float32", "int32")
