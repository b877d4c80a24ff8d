"""The norm before a product of a few rows and the gating after it, which then need no launches."""

import kernelry as kr
from kernelry.authoring import run
from kernelry_fused.kernels.gating import GatedActivation
from kernelry_fused.kernels.linear import FEW_ROWS, FusedLinear, Linear
from kernelry_fused.rewrites.patterns import attributes, operands


def _is_thin(node: kr.Node) -> bool:
    call = node.call
    if call is None or call.spec not in (Linear, FusedLinear):
        return False
    is_plain = call.attrs.get("transpose", True) and not call.attrs.get("activation")
    return is_plain and call.facts.rows <= FEW_ROWS


def _fused(product: kr.Node, *inputs: kr.Tensor, **more: object) -> kr.Tensor:
    attrs = {name: given for name, given in attributes(product).items() if name != "transpose"}
    return run(FusedLinear, *inputs, **attrs | more)


@kr.rule("rewrite:normed product", Linear)
def normed(y: kr.Node) -> kr.Tensor | None:
    x, weights = operands(y)
    if not _is_thin(y) or x.kernel != "RMSNorm":
        return None
    raw, norm = operands(x)
    return _fused(y, raw, weights, norm, epsilon=attributes(x)["epsilon"])


@kr.rule("rewrite:gated product", GatedActivation)
def gated(y: kr.Node) -> kr.Tensor | None:
    halves = operands(y)
    if not y.ndim or any(each.kernel != "StridedSlice" or each.uses > 1 for each in halves):
        return None
    [whole], half = operands(halves[0]), y.shape[-1]
    if not _is_thin(whole) or whole.shape != (*y.shape[:-1], 2 * half) or whole.uses > 2:
        return None
    for first, each in zip((0, half), halves, strict=True):
        wanted = [*map(range, y.shape[:-1]), range(first, first + half)]
        if operands(each)[0] is not whole or each.call is None or [*each.call.facts] != wanted:
            return None
    return _fused(whole, *operands(whole), activation=attributes(y)["activation"])
