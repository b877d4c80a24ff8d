// PTX instructions in plain OpenCL C, by the layouts that the PTX ISA gives for them. Nothing here
// comes from the dialect. All warps of a group run the same instructions, so a barrier joins lanes.

#define MOST_THREADS 256
#define POSTED 6

typedef struct {
  float *sums, a[32];
  ulong descriptors[2];
  int width, kind, adds, turns[2], batch;
} Product;

typedef struct {
  __local uint *board;
  int thread, side;
  // The copies under way, oldest first, and the group that each belongs to.
  __local uint *targets[64];
  __global const uint *sources[64];
  int groups[64], first, count, committed;
  // Likewise the wide products.
  Product products[32];
  int done, started, batches;
} State;

// PoCL would copy a function that asks for the thread's id into each of its callers.
#define APART __attribute__((noinline, optnone))
#define LANE (ptx->thread % 32)
#define OF(lane, k) ptx->board[(ptx->side * MOST_THREADS + ptx->thread - LANE + (lane)) * POSTED + (k)]

APART void pin(State *ptx, uint a, uint b, uint c, uint d, uint e, uint f) {
  ptx->side ^= 1;
  OF(LANE, 0) = a, OF(LANE, 1) = b, OF(LANE, 2) = c, OF(LANE, 3) = d, OF(LANE, 4) = e, OF(LANE, 5) = f;
}
#define post(...) pin(__VA_ARGS__), barrier(CLK_LOCAL_MEM_FENCE)

// An address has lost its high bits. One that is not a multiple of 16 would fault, and here is lost.
__local uint *shared_at(State *ptx, uint address) {
  return address % 16 ? ptx->board : (__local uint *)((size_t)ptx->board + (int)(address - (uint)(size_t)ptx->board));
}

APART float from_f16(uint bits) { ushort h = bits; return vload_half(0, (half *)&h); }
float from_bf16(uint bits) { return as_float(bits << 16); }
APART uint to_f16(float x) { ushort h; vstore_half_rte(x, 0, (half *)&h); return h; }
uint to_bf16(float x) { uint u = as_uint(x); return x != x ? 0x7fff : (u + 0x7fff + (u >> 16 & 1)) >> 16; }

#define cvt_f32_f16(d, a) d = from_f16(a)
#define cvt_rn_f16_f32(d, a) d = to_f16(a)
#define cvt_rn_f16x2_f32(d, a, b) d = to_f16(a) << 16 | to_f16(b)
#define cvt_rn_bf16x2_f32(d, a, b) d = to_bf16(a) << 16 | to_bf16(b)
#define cvt_rna_tf32_f32(d, a) d = (as_uint(a) + 0x1000) & ~0x1fff
#define ex2_approx_ftz_f32(d, a) d = exp2(a)
#define rcp_approx_ftz_f32(d, a) d = 1 / (a)
#define split_b64(a, b, c, d, x) a = (x) & 0xffff, b = (x) >> 16 & 0xffff, c = (x) >> 32 & 0xffff, d = (x) >> 48
#define mov_b64(x, a, b, c, d) x = a | (ulong)b << 16 | (ulong)c << 32 | (ulong)d << 48
#define shfl_sync_bfly_b32(d, a, b, clamp, mask) post(ptx, a, 0, 0, 0, 0, 0), d = OF(LANE ^ (b), 0)

// Lanes 8 i to 8 i + 7 give the rows of matrix i. Each run of four lanes gets a row, or a column.
APART uint of_matrix(State *ptx, int i, bool transposed) {
  uint pair = 0;
  for (int n = 0; n < 2; n++) {
    const int line = LANE / 4, along = LANE % 4 * 2 + n;
    const int row = transposed ? along : line, column = transposed ? line : along;
    pair |= (shared_at(ptx, OF(8 * i + row, 0))[column / 2] >> column % 2 * 16 & 0xffff) << 16 * n;
  }
  return pair;
}
#define LDMATRIX(t, a, b, c, d, address) \
  post(ptx, address, 0, 0, 0, 0, 0), \
  a = of_matrix(ptx, 0, t), b = of_matrix(ptx, 1, t), c = of_matrix(ptx, 2, t), d = of_matrix(ptx, 3, t)
#define ldmatrix_sync_aligned_m8n8_x4_shared_b16(a, b, c, d, p) LDMATRIX(false, a, b, c, d, p)
#define ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(a, b, c, d, p) LDMATRIX(true, a, b, c, d, p)

// With group = lane >> 2 and member = lane % 4, element i of a lane is at these rows and columns:
//   16 bits   A: group + 8 (i / 2 % 2), 2 member + i % 2 + 8 (i / 4)   B: 2 member + i % 2 + 8 (i / 2), group
//   tf32      A: group + 8 (i % 2), member + 4 (i / 2)                 B: member + 4 i, group
//   the sums: group + 8 (i / 2), 2 member + i % 2
enum { F16, BF16, TF32 };
float element(State *ptx, int kind, int lane, int first, int i) {
  if (kind == TF32) return as_float(OF(lane, first + i) & ~0x1fff);
  const uint bits = OF(lane, first + i / 2) >> i % 2 * 16 & 0xffff;
  return kind == F16 ? from_f16(bits) : from_bf16(bits);
}
APART float sum_of(State *ptx, int kind, int i) {
  const int row = LANE / 4 + 8 * (i / 2), column = LANE % 4 * 2 + i % 2;
  float total = 0;
  for (int k = 0; k < (kind == TF32 ? 8 : 16); k++) {
    const int member = kind == TF32 ? k % 4 : k % 8 / 2;
    const int in_a = kind == TF32 ? row / 8 + k / 4 * 2 : k % 2 + row / 8 * 2 + k / 8 * 4;
    const int in_b = kind == TF32 ? k / 4 : k % 2 + k / 8 * 2;
    total += element(ptx, kind, row % 8 * 4 + member, 0, in_a) * element(ptx, kind, column * 4 + member, 4, in_b);
  }
  return total;
}
#define MMA(kind, d0, d1, d2, d3, a0, a1, a2, a3, b0, b1, c0, c1, c2, c3) \
  post(ptx, a0, a1, a2, a3, b0, b1), \
  d0 = c0 + sum_of(ptx, kind, 0), d1 = c1 + sum_of(ptx, kind, 1), \
  d2 = c2 + sum_of(ptx, kind, 2), d3 = c3 + sum_of(ptx, kind, 3)
#define mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32(...) MMA(F16, __VA_ARGS__)
#define mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32(...) MMA(BF16, __VA_ARGS__)
#define mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32(...) MMA(TF32, __VA_ARGS__)

// A copy spoils its target as early as it may, and arrives as late as it may.
APART void start_copy(State *ptx, uint address, __global const uint *source, int size) {
  const int n = ptx->count++ % 64;
  ptx->targets[n] = shared_at(ptx, (size_t)source % 16 && size ? 1 : address);
  ptx->sources[n] = size ? source : 0, ptx->groups[n] = ptx->committed;
  for (int k = 0; k < 4; k++) ptx->targets[n][k] = ~0u;
}
APART void await_copies(State *ptx, int pending) {
  for (; ptx->first < ptx->count && ptx->groups[ptx->first % 64] < ptx->committed - pending; ptx->first++)
    for (int k = 0, n = ptx->first % 64; k < 4; k++) ptx->targets[n][k] = ptx->sources[n] ? ptx->sources[n][k] : 0;
}
#define cp_async_cg_shared_global(target, source, bytes, size) start_copy(ptx, target, source, size)
#define cp_async_commit_group() ptx->committed++
#define cp_async_wait_group(n) await_copies(ptx, n)

// An element of an operand by its descriptor, which has in units of 16 bytes the start at bit 0, the
// leading offset at 16 and the stride at 32. Bit 62 has the swizzle: 128, 64 or 32 bytes.
APART float described(State *ptx, int kind, ulong descriptor, int turns, int outer, int k) {
  const uint width = 256 >> (descriptor >> 62), run = width / 2;
  const uint leading = (descriptor >> 16 & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
  uint address = (descriptor & 0x3fff) * 16;
  if (turns) address += outer % run * 2 + outer / run * leading + k % 8 * width + k / 8 * stride;
  else address += k * 2 + outer % 8 * width + outer / 8 * stride;
  address ^= address >> 3 & width - 16;
  // Of an address, 18 bits are left. That does for arrays of under 128 KB.
  const int past = (int)(address - (uint)(size_t)ptx->board) << 14 >> 14;
  const uint bits = *(__local ushort *)((size_t)ptx->board + past);
  return kind == F16 ? from_f16(bits) : from_bf16(bits);
}
APART void start_product(State *ptx, int width, int kind, float *sums, ulong a, ulong b, int adds, int turns_a, int turns_b) {
  Product *p = ptx->products + ptx->started++ % 32;
  p->sums = sums, p->width = width, p->kind = kind, p->adds = adds, p->batch = ptx->batches;
  p->descriptors[0] = a, p->descriptors[1] = b, p->turns[0] = turns_a, p->turns[1] = turns_b;
  for (int n = 0; n < 32 && !a; n++) {
    const int k = n % 16, lane = LANE / 4 * 4 + k % 8 / 2;
    p->a[n] = element(ptx, kind, lane, 0, k % 2 + n / 16 * 2 + k / 8 * 4);
  }
}
// A product reads shared memory, and writes its sums, as late as it may.
APART void await_products(State *ptx, int pending) {
  for (; ptx->done < ptx->started && ptx->products[ptx->done % 32].batch < ptx->batches - pending; ptx->done++) {
    Product *p = ptx->products + ptx->done % 32;
    for (int n = 0; n < 32 && p->descriptors[0]; n++) {
      const int row = ptx->thread % 128 / 32 * 16 + LANE / 4 + n / 16 * 8;
      p->a[n] = described(ptx, p->kind, p->descriptors[0], p->turns[0], row, n % 16);
    }
    for (int i = 0; i < p->width / 2; i++) {
      const int column = i / 4 * 8 + LANE % 4 * 2 + i % 2;
      if (!p->adds) p->sums[i] = 0;
      for (int k = 0; k < 16; k++)
        p->sums[i] += p->a[i / 2 % 2 * 16 + k] * described(ptx, p->kind, p->descriptors[1], p->turns[1], column, k);
    }
  }
}
#define wgmma(width, kind, sums, a, b, adds, sign_a, sign_b, turns_a, turns_b) \
  start_product(ptx, width, kind, sums, a, b, adds, turns_a, turns_b)
#define wgmma_held(width, kind, sums, a0, a1, a2, a3, b, adds, sign_a, sign_b, turns_b) \
  post(ptx, a0, a1, a2, a3, 0, 0), start_product(ptx, width, kind, sums, 0, b, adds, 0, turns_b)
#define wgmma_commit_group_sync_aligned() ptx->batches++
#define wgmma_wait_group_sync_aligned(n) await_products(ptx, n)
#define wgmma_fence_sync_aligned()
#define fence_proxy_async_shared_cta()
