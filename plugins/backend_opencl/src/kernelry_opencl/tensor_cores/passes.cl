// The passes around a tensor-core product. KIND is the name of its dtype in PTX.

typedef ushort bits;

// Lengthen each line to `pitch` with zeros, since tiles are copied in aligned 16-byte chunks.
__kernel void pad(__global const bits *source, __global bits *target, int length, int pitch, int count)
{
    const uint place = get_global_id(0), line = place / pitch, along = place % pitch;
    if (place < count) target[place] = along < length ? source[line * length + along] : 0;
}

// Add up the partial products of a split inner dimension.
__kernel void add_up(__global const float *partials, __global bits *result, int splits, int count)
{
    const uint place = get_global_id(0);
    if (place >= count) return;
    float total = 0;
    _Pragma("unroll 4") for (int split = 0; split < splits; split++)
        total += partials[(size_t)split * count + place];
    bits rounded;
    asm("cvt.rn." KIND ".f32 %0, %1;" : "=h"(rounded) : "f"(total));
    result[place] = rounded;
}
