"""The `foreach` operators that optimisers use, each as one replay for all of its tensors.

What these decline, PyTorch runs tensor by tensor.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import kernelry as kr
from kernelry.authoring import run
from kernelry_torch.aten.families.elementwise import lerp
from kernelry_torch.aten.operands import as_dtype, decline_unless, kind, widen
from kernelry_torch.aten.replaying import replayed
from kernelry_torch.aten.table import aten, mapping

Formula = Callable[..., Any]

# Of so few tensors, the launches that a replay saves don't pay for recording it.
_FEWEST = 4

_ARITHMETIC = "Scalar", "ScalarList", "List", "Tensor"
_FORMULAS: dict[str, tuple[Formula, Sequence[str]]] = {
    "add": (lambda x, y, alpha=1: x + y * alpha, _ARITHMETIC),
    "sub": (lambda x, y, alpha=1: x - y * alpha, _ARITHMETIC[:3]),
    "mul": (operator.mul, _ARITHMETIC),
    "div": (operator.truediv, _ARITHMETIC),
    "addcmul": (lambda x, a, b, value: x + a * b * value, _ARITHMETIC[:2]),
    "addcdiv": (lambda x, a, b, value: x + a / b * value, _ARITHMETIC[:2]),
    "lerp": (lerp, _ARITHMETIC[:3]),
    "maximum": (kr.maximum, ["List"]),
    "sqrt": (kr.sqrt, ["default"]),
    "neg": (operator.neg, ["default"]),
}
_NEVER_IN_PLACE = "maximum", "sqrt", "neg"
_meta, _dtype = operator.attrgetter("meta"), operator.attrgetter("dtype")


@replayed
def _for_all(formula: Formula, count: int, *operands: kr.Tensor) -> list[kr.Tensor]:
    """The tensors of the lists, one list after another, and then a table of the numbers."""
    *tensors, numbers = operands
    results = []
    for at in range(count):
        row = [*map(widen, tensors[at::count]), *kr.unstack(numbers[at % len(numbers)])]
        results.append(as_dtype(formula(*row), tensors[at].dtype))
    return results


@replayed
def _update_all(name: str, count: int, *operands: kr.Tensor) -> None:
    """The same, where all share one row of numbers. The first list keeps its buffers."""
    *tensors, numbers = operands
    for at in range(count):
        x, *others = tensors[at::count]
        row = kr.reshape(numbers, (numbers.size,)) if numbers.size else None
        x[()] = run("kernelry.UpdateElements", x, others, row, formula=name)


def _operands(
    first: Sequence[kr.Tensor], others: Sequence[Any], alpha: complex
) -> tuple[list[kr.Tensor], kr.Tensor | None, list[tuple[Any, ...]]]:
    """The lists' tensors; a 0-d factor; and a row of numbers for each tensor, or one for all."""
    count, metas = len(first), list(map(_meta, first))
    decline_unless(count >= _FEWEST and kind(first[0]) == "f", "it is for many tensors of floats")
    decline_unless(len(set(map(_dtype, metas))) == 1, "the dtypes differ")
    tensors, factor, columns = list(first), None, list[Sequence[Any]]()
    for each in (*others, *([] if alpha == 1 else [alpha])):
        if isinstance(each, kr.Tensor):
            decline_unless(not each.ndim and kind(each) == "f", "the factor is no real number")
            factor = as_dtype(each, _wide(first))
        elif isinstance(each, list) and isinstance(each[0], kr.Tensor):
            decline_unless(list(map(_meta, each)) == metas, "the lists differ")
            tensors += each
        else:
            columns.append(each if isinstance(each, list) else [each])
    decline_unless(all(complex not in map(type, each) for each in columns), "a number is complex")
    if all(len(set(each)) == 1 for each in columns):
        return tensors, factor, [tuple(each[0] for each in columns)]
    return tensors, factor, [(x,) for x in columns[0]]  # No operator takes a second column.


def _wide(tensors: Sequence[kr.Tensor]) -> kr.DType:
    return kr.float64 if tensors[0].dtype == kr.float64 else kr.float32


def _foreach(
    name: str, first: Sequence[kr.Tensor], *others: Any, alpha: complex = 1
) -> list[kr.Tensor]:
    tensors, factor, rows = _operands(first, others, alpha)
    tensors += [] if factor is None else [factor] * len(first)
    return _for_all(_FORMULAS[name][0], len(first), *tensors, kr.asarray(rows, dtype=_wide(first)))


def _in_place(
    name: str, first: Sequence[kr.Tensor], *others: Any, alpha: complex = 1
) -> tuple[Sequence[kr.Tensor]]:
    tensors, factor, rows = _operands(first, others, alpha)
    if name in _NEVER_IN_PLACE or len(rows) > 1 or (factor is not None and rows[0]):
        return (_foreach(name, first, *others, alpha=alpha),)
    numbers = kr.asarray(rows[0], dtype=_wide(first)) if factor is None else factor
    _update_all(name, len(first), *tensors, numbers)
    return (first,)


for _name, (_, _overloads) in _FORMULAS.items():
    for _overload in _overloads:
        _pure, _changing = (
            getattr(getattr(aten, f"_foreach_{_name}{end}"), _overload) for end in ("", "_")
        )
        mapping(_pure, promote=False)(functools.partial(_foreach, _name))
        mapping(_changing, promote=False, writes=["self"])(functools.partial(_in_place, _name))
