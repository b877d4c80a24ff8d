"""Prints the matrix instructions that tiles are lowered to."""

from kernelry_portable.language.ir import Node
from kernelry_portable.rendering.accesses import Accesses
from kernelry_portable.rendering.expressions import bare


def matrix_instruction(printer: Accesses, node: Node) -> None:
    """Print a statement, which may declare the name that its node then stands for."""
    operands = [bare(printer.take(arg)) for arg in node.args]
    fields = {name: str(given) for name, given in node.fields.items()}
    fields["operands"] = ", ".join(operands)
    variants = [fields[name] for name in ("order", "dtype", "width") if name in fields]
    if node.detail is not None:
        array = printer.arrays[node.detail]
        fields["memory"] = array.name
        variants.insert(0, array.layout)
    variants[:0] = [fields["kind"]] if "kind" in fields else []
    # The most specific key wins, as "matrix_load_a.vector.rows" does over "matrix_load_a.rows".
    keys = [node.op]
    for variant in variants:
        keys = [each for key in keys for each in (f"{key}.{variant}", key)]
    if node.dtype is not None:
        printer.let(node, printer.spell(tuple(keys), *operands, **fields))
    else:
        name = printer.texts[node] = printer.new_name()
        printer.line(printer.spell(tuple(keys), *operands, name=name, **fields))
