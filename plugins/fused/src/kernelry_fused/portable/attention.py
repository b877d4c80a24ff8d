"""Every form of attention, and its gradients."""

from typing import Any

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.attention import Attention, AttentionFacts, AttentionGrad
from kernelry_fused.kernels.cache import CachedAttention
from kernelry_fused.kernels.packed import CausalAttention, CausalAttentionGrad


def is_narrow(call: kr.KernelCall) -> bool | str:
    dtypes = {meta.dtype for _, meta in call.flat_inputs}
    return kr.float64 not in dtypes or "its tiles and its exponential are those of float32"


@kp.plan(Attention, supports=is_narrow)
def attention(plan: kp.Plan, *arrays: Any, facts: AttentionFacts) -> Any:
    from kernelry_fused.portable import attention_launches

    return attention_launches.attend(plan, facts, arrays[:3], *arrays[3:])


@kp.plan(CausalAttention, supports=is_narrow)
def causal_attention(
    plan: kp.Plan, qkv: kp.Array, key: kp.Array | None, *, facts: AttentionFacts
) -> Any:
    from kernelry_fused.portable import attention_launches

    return attention_launches.attend(plan, facts, [qkv], None, None, key)


@kp.plan(CachedAttention, supports=is_narrow)
def cached_attention(
    plan: kp.Plan, qkv: kp.Array, cache: kp.Array, position: kp.Array, *, facts: AttentionFacts
) -> Any:
    from kernelry_fused.portable import attention_launches

    return attention_launches.attend(plan, facts, [qkv, cache], None, position, None)


@kp.plan(CausalAttentionGrad, supports=is_narrow)
def causal_attention_grad(plan: kp.Plan, *arrays: Any, facts: AttentionFacts) -> Any:
    from kernelry_fused.portable import attention_launches

    return attention_launches.packed_gradient(plan, facts, *arrays)


@kp.plan(AttentionGrad, supports=is_narrow)
def attention_grad(plan: kp.Plan, *arrays: Any, facts: AttentionFacts) -> Any:
    from kernelry_fused.portable import attention_launches

    return attention_launches.gradients(plan, facts, *arrays)
