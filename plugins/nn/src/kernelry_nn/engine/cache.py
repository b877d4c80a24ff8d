"""The 16-bit cache with a slot for each request, and how large it is made."""

import math
from typing import NamedTuple

import kernelry as kr
from kernelry.authoring import require, run
from kernelry_nn.decoder.capacity import device_bytes, is_emulated
from kernelry_nn.decoder.config import DecoderConfig
from kernelry_nn.gpt import GPTConfig
from kernelry_nn.tensors import cast

_LONGEST_BY_DEFAULT, _SHORTEST_BY_DEFAULT = 32768, 256
# Without workgroups, each step copies the whole cache.
_LONGEST_WITHOUT_GROUPS = 2048
# For a device that is the host, or that does not tell its size.
_MODEST_BYTES = 2 << 30
# From this many tokens on, attention can use matrix cores, which take queries of 16 bits too.
_FEWEST_FOR_TILES = 16


def _token_shape(config: DecoderConfig | GPTConfig) -> tuple[int, int, int]:
    return 2, config.heads if isinstance(config, GPTConfig) else config.key_heads, config.head_size


def _default_capacity(config: DecoderConfig | GPTConfig, slots: int) -> int:
    limits, total = getattr(kr.find_backend(kr.get_backend()), "limits", None), device_bytes()
    room = _MODEST_BYTES if total is None else (total - kr.memory().num_bytes) // 2
    if limits is None or is_emulated():
        room = min(room, _MODEST_BYTES)
    layer_bytes = 2 * slots * math.prod(_token_shape(config))
    most = [_LONGEST_BY_DEFAULT, room // (config.layers * layer_bytes)]
    if limits is not None:
        most.append(min(limits.binding_bytes, limits.buffer_bytes, 2**31) // layer_bytes)
        most.append(_LONGEST_BY_DEFAULT if limits.workgroups else _LONGEST_WITHOUT_GROUPS)
    # A power of two, so that a little more or less free memory needs no other programs.
    return min(config.context, 1 << max(min(most), _SHORTEST_BY_DEFAULT).bit_length() - 1)


def allocate(
    config: DecoderConfig | GPTConfig, slots: int, capacity: int | None
) -> list[kr.Variable]:
    """Each layer's keys and values. By default a slot is as long as the device has room for."""
    require(slots > 0, f"slots must be above 0, not {slots}")
    tokens = _default_capacity(config, slots) if capacity is None else capacity
    require(
        0 < tokens <= config.context,
        f"the context must be from 1 to the model's {config.context:,} tokens, not {tokens:,}",
    )
    shape = slots, tokens, *_token_shape(config)
    try:
        return [kr.Variable(kr.zeros(shape, dtype=kr.float16)) for _ in range(config.layers)]
    except (kr.OutOfMemoryError, kr.LimitError) as error:
        if capacity is not None or tokens <= _SHORTEST_BY_DEFAULT:
            size = 2 * config.layers * math.prod(shape) / 1e9
            raise kr.OutOfMemoryError(
                f"a cache of {slots} x {tokens:,} tokens takes {size:.1f} GB, which the device "
                f"cannot hold; ask for a shorter context or fewer slots ({error})"
            ) from None
    return allocate(config, slots, tokens // 2)


class Places(NamedTuple):
    """What a model attends through: the cache, and each row's slot and earlier tokens [batch]."""

    layers: list[kr.Variable]
    slots: kr.Tensor
    starts: kr.Tensor
    length: int

    @property
    def positions(self) -> kr.Tensor:
        """Those of the new tokens, [batch, length]."""
        starts = kr.reshape(self.starts, (-1, 1))
        return starts if self.length == 1 else starts + kr.arange(self.length)

    def attend(
        self,
        layer: int,
        q: kr.Tensor,
        k: kr.Tensor,
        v: kr.Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
    ) -> kr.Tensor:
        """Adds the new tokens to a layer of the cache, and attends from them."""
        cache, places = self.layers[layer], (self.slots, self.starts)
        kr.run_kernel("kernelry.AppendToSlots", [cache, k, v, *places], donate=True)
        queries = cast(q, cache.dtype) if self.length >= _FEWEST_FOR_TILES else q
        attended = run(
            "kernelry.SlotAttention", queries, cache, *places, scale=scale, window=window
        )
        return cast(attended, q.dtype)
