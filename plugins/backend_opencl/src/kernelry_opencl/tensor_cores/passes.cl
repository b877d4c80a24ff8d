// The passes around a tensor-core product. KIND is the name of its dtype in PTX.

typedef ushort bits;

// Lengthen each line to `pitch` with zeros, since tiles are copied in aligned 16-byte chunks.
// A thread writes one of the `count` chunks.
__kernel void pad(__global const bits *source, __global uint4 *target, int length, int pitch, int count)
{
    const uint chunk = get_global_id(0), line = chunk * 8 / pitch, along = chunk * 8 % pitch;
    if (chunk >= count) return;
    uint own[8];
    _Pragma("unroll") for (int i = 0; i < 8; i++) own[i] = along + i < length ? source[line * length + along + i] : 0;
    target[chunk] = (uint4)(own[0] | own[1] << 16, own[2] | own[3] << 16, own[4] | own[5] << 16, own[6] | own[7] << 16);
}

inline bits rounded(float x)
{
    bits y;
    asm("cvt.rn." KIND ".f32 %0, %1;" : "=h"(y) : "f"(x));
    return y;
}

// Add up the partial products of a split inner dimension, four results a thread.
__kernel void add_up(__global const float *partials, __global bits *result, int splits, int count)
{
    const uint first = get_global_id(0) * 4;
    if (first >= count) return;
    if (count % 4 == 0) {
        float4 total = 0;
        _Pragma("unroll 4") for (int split = 0; split < splits; split++)
            total += ((__global const float4 *)partials)[((size_t)split * count + first) / 4];
        ((__global ushort4 *)result)[first / 4] = (ushort4)(rounded(total.x), rounded(total.y), rounded(total.z), rounded(total.w));
        return;
    }
    for (uint place = first; place < min(first + 4, (uint)count); place++) {
        float total = 0;
        _Pragma("unroll 4") for (int split = 0; split < splits; split++)
            total += partials[(size_t)split * count + place];
        result[place] = rounded(total);
    }
}
