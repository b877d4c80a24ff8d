"""The product of a few rows with a large matrix, which is bound by reading that matrix once."""

import kernelry_portable as kp
from kernelry_portable.tuned.operands import Product

MOST_ROWS = 4


def columns_a_group(product: Product, threads: int) -> int:
    """How many columns a group computes; its threads also share out the inner axis."""
    return threads // 32 if product.b.inner_major else 32


def thin_product(
    group: kp.Group, a: kp.Input, b: kp.Input, result: kp.Output, *, product: Product, part: int
) -> None:
    """Sum `part` inner terms for all rows and some columns."""
    split, batch, block = group.ids
    rows, width = int(product.rows), columns_a_group(product, group.threads)
    # Neighbouring threads read neighbouring vectors of b, whichever way it lies.
    if product.b.inner_major:
        slices, across, along = 32, 1, 4
        lane, own_slice = divmod(group.thread, slices)
    else:
        slices, across, along = group.threads // (width // 4), 4, 1
        own_slice, lane = divmod(group.thread, width // 4)
    own_column = block * width + lane * across
    read = product.b.reader(b, batch, own_column, product.columns, along_inner=along == 4)
    starts = [product.a.outer(batch, kp.value(row)) for row in range(rows)]
    sums = [[kp.var(0.0) for _ in range(across)] for _ in range(rows)]
    stride = slices * along
    for step in kp.range(kp.ceil_div(part, 4 * stride)):
        for unrolled in range(4):
            first = split * part + (step * 4 + unrolled) * stride + own_slice * along
            values = read(first, product.inner)
            for start, totals in zip(starts, sums, strict=True):
                for n, value in enumerate(values):
                    term = first + n % along
                    index, present = product.a.locate(start, product.a.inner(term))
                    factor = a.get(index, 0, where=(term < product.inner) & present)
                    totals[n % across].set(kp.fma(factor, value, totals[n % across]))

    pitch = rows * width + 1
    partials = kp.shared((slices * pitch,))
    for row, totals in enumerate(sums):
        for n, total in enumerate(totals):
            partials[own_slice * pitch + row * width + lane * across + n] = total
    kp.barrier(shared_only=True)
    for place in kp.range(group.thread, rows * width, group.threads):
        row_value, column = place // width, block * width + place % width
        with kp.when(column < product.columns):
            whole = kp.var(0.0)
            for each in range(slices):
                whole += partials[each * pitch + place]
            result[product.index(split, batch, row_value, column)] = whole
