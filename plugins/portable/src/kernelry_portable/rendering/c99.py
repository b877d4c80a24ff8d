"""Plain C, which the other dialects extend. It runs map kernels."""

from kernelry_portable.rendering.dialect import Dialect, Listing, calls

_TYPES = {"bool": "bool", "int32": "int", "uint32": "unsigned", "float32": "float"}

_STATEMENTS = {
    "literal.int32": "{0}",
    "literal.uint32": "{0}u",
    "literal.float32": "{0}f",
    # A float that has no portable literal, from its bits.
    "literal.bits": "float_from_bits({0})",
    "argument": "{0}",
    "let": "{type} {name} = {0};",
    "variable": "{type} {name} = {0};",
    "assign": "{name} = {0};",
    "loop": "for (int {name} = {0}; {name} < {1}; {name} += {2}) {{",
    "branch": "if ({0}) {{",
    "break": "if ({0}) {{ break; }}",
    "load": "{memory}[{index}]",
    "store": "{memory}[{index}] = {0};",
    # A load that must not happen where the mask is false, and the index that it is given.
    "masked": "({mask} ? {0} : {zero})",
    "masked_index": "{index}",
}

_OPERATIONS = {
    "add": "({0} + {1})",
    "subtract": "({0} - {1})",
    "multiply": "({0} * {1})",
    "divide": "({0} / {1})",
    "negate": "(-{0})",
    # Signed overflow is undefined in C, so these serve where the tracer cannot rule it out.
    "add.wrapping": "(int)((unsigned){0} + (unsigned){1})",
    "subtract.wrapping": "(int)((unsigned){0} - (unsigned){1})",
    "multiply.wrapping": "(int)((unsigned){0} * (unsigned){1})",
    "shift_left.wrapping": "(int)((unsigned){0} << {1})",
    "quotient": "({0} / {1})",
    "remainder": "({0} % {1})",
    "quotient.int32": "(int)((unsigned){0} / (unsigned){1})",
    "remainder.int32": "(int)((unsigned){0} % (unsigned){1})",
    "less": "({0} < {1})",
    "less_equal": "({0} <= {1})",
    "equal": "({0} == {1})",
    "and": "({0} & {1})",
    "or": "({0} | {1})",
    "xor": "({0} ^ {1})",
    "not": "(~{0})",
    "and.bool": "({0} && {1})",
    "or.bool": "({0} || {1})",
    "xor.bool": "({0} != {1})",
    "not.bool": "(!{0})",
    "shift_left": "({0} << {1})",
    "shift_right": "({0} >> {1})",
    "select": "({0} ? {1} : {2})",
    "min": "({0} < {1} ? {0} : {1})",
    "max": "({0} < {1} ? {1} : {0})",
    "cast": "({type}){0}",
    "bitcast": "({type}){0}",
    "bitcast.float32": "({type})float_bits({0})",
    "bitcast_to_float": "float_from_bits({0})",
    **calls("fabs", "floor", "sqrt", "exp", suffix="f"),
}

_PROLOGUE = """\
#include <math.h>
#include <stdbool.h>

typedef union { float real; unsigned bits; } word;
static inline unsigned float_bits(float real) { return (word){.real = real}.bits; }
static inline float float_from_bits(unsigned bits) { return (word){.bits = bits}.real; }
"""


def _frame(listing: Listing) -> str:
    lines = [_PROLOGUE + listing.helpers, "void run(void **buffers, const word *scalars) {"]
    for position, buffer in enumerate(listing.buffers):
        lines.append(f"  {_TYPES[buffer.element]} *{buffer.name} = buffers[{position}];")
    for position, (name, dtype) in enumerate(listing.scalars):
        member = "real" if dtype == "float32" else "bits"
        lines.append(f"  const {_TYPES[dtype]} {name} = scalars[{position}].{member};")
    loop = f"  for (int index = 0; index < {listing.bound}; index++) {{"
    return "\n".join([*lines, loop, listing.body, "  }", "}", ""])


C99 = Dialect("c99", _frame, _TYPES, _STATEMENTS | _OPERATIONS)
"""Prints `void run(void **buffers, const word *scalars)`, which loops over all the elements."""
