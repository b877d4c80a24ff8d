// What the tensor-core products share: copying tiles in, and writing results out.
//
// Defined before this text: TILE_ROWS, TILE_COLUMNS, THREADS, STAGES, KIND, ELEMENT_BYTES,
// A_INNER_MAJOR and B_INNER_MAJOR (whether the inner dimension is the contiguous one), and
// HALF_RESULT. With a tail from kr.jit, also the function `tail`, TAIL_PARAMETERS and
// TAIL_ARGUMENTS for its buffers, and WHOLE_TILES if no tile reaches past the result.
//
// A tile lies in shared memory as lines of 128 bytes, whose 16-byte chunks are permuted by the
// line's number. That is the 128-byte swizzle of wgmma.
// An inner-major operand has one line for each of its rows. The other kind has square blocks with
// one line for each inner index.

#define DEPTH (128 / ELEMENT_BYTES)
#define CHUNK (16 / ELEMENT_BYTES)
#define A_BYTES (TILE_ROWS * 128)
#define STAGE_BYTES ((TILE_ROWS + TILE_COLUMNS) * 128)
#define SWIZZLED(line, chunk) ((line) * 128 + (((chunk) ^ ((line) & 7)) << 4))
#define UNROLLED _Pragma("unroll")

// The first build of a Hopper program is only for its PTX. This line, which is taken out of that,
// leaves the assembler nothing to do.
#define SKIP_FIRST_BUILD asm volatile("exit; //FIRST BUILD")

#define BUFFERS __global const uchar *a, __global const uchar *b, RESULTS
#define SIZES \
    int rows, int inner, int columns, int a_pitch, int b_pitch, int a_batch_step, \
    int b_batch_step, int steps

// For wgmma, slice k of a tile: its address, the bytes between its blocks and between its runs of
// eight lines, all in units of 16, and the 128-byte swizzle.
#define DESCRIPTOR(tile, inner_major, k) \
    ((ulong)((((tile) & 0x3FFFF) >> 4) + (k) * (inner_major ? 2 : 128) + ((inner_major ? 1 : 512) << 16)) \
        | 64UL << 32 | 1UL << 62)

inline uint pack(float low, float high)
{
    uint both;
    asm("cvt.rn." KIND "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

// A 16-bit result leaves in runs of RUN_WORDS words, each at the element `place`.
#ifdef TAIL_PARAMETERS
#define RESULTS TAIL_PARAMETERS
#define RUN_WORDS 2
#define STORE_RUN(place, words) \
    tail(TAIL_ARGUMENTS, (place) / 4, unpack((words)[0], 0), unpack((words)[0], 1), unpack((words)[1], 0), unpack((words)[1], 1))

inline float unpack(uint both, int high)
{
    float x, y;
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32." KIND " %0, a; cvt.f32." KIND " %1, b; }"
        : "=f"(x), "=f"(y) : "r"(both));
    return high ? y : x;
}
#else
#define RESULTS __global uchar *result
#define RUN_WORDS 4
#define STORE_RUN(place, words) store_run(result, place, words)

inline void store_run(__global uchar *result, uint place, const uint *words)
{
    uint4 run;
    run.x = words[0], run.y = words[1], run.z = words[2], run.w = words[3];
    ((__global uint4 *)result)[place / 8] = run;
}
#endif

#ifdef WHOLE_TILES
#define IS_INSIDE(row, column) true
#else
#define IS_INSIDE(row, column) ((row) < rows && (column) < columns)
#endif

// Start copying `extent` rows from `outer_start` on, DEPTH deep. What lies outside becomes zero.
inline void copy_tile(
    uint target, __global const uchar *source, bool inner_major, int extent, int pitch,
    int outer_start, int outer_size, int inner_start, int inner_size)
{
    const int first_line = get_local_id(0) / 8, chunk = get_local_id(0) % 8;
    UNROLLED for (int more = 0; more < extent; more += THREADS / 8) {
        const int outer = outer_start + (inner_major ? first_line + more : more / DEPTH * DEPTH + chunk * CHUNK);
        const int along = inner_start + (inner_major ? chunk * CHUNK : first_line + more % DEPTH);
        const uint element = inner_major ? (uint)outer * pitch + along : (uint)along * pitch + outer;
        // With a size of 0 nothing is read, so the address may be anything.
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::
            "r"(target + SWIZZLED(first_line, chunk) + more * 128),
            "l"(source + (ulong)element * ELEMENT_BYTES),
            "r"(outer < outer_size && along < inner_size ? 16 : 0));
    }
}

// Tiles are numbered down bands of eight tile rows, so that those that are computed together share
// operands in the L2 cache.
#define PLACE_TILE(number) \
    const uint band_tiles = 8 * ((columns + TILE_COLUMNS - 1) / TILE_COLUMNS); \
    const uint band = (number) / band_tiles, in_band = (number) % band_tiles; \
    const uint band_rows = min(8u, (rows + TILE_ROWS - 1) / TILE_ROWS - band * 8); \
    const int first_row = (band * 8 + in_band % band_rows) * TILE_ROWS; \
    const int first_column = in_band / band_rows * TILE_COLUMNS;

#define FIND_TILE \
    __local uint4 memory[STAGES * STAGE_BYTES / 16] __attribute__((aligned(1024))); \
    const uint shared_start = (uint)(size_t)memory; \
    const int thread = get_local_id(0), lane = thread % 32; \
    PLACE_TILE((uint)get_group_id(0)) \
    const int first_inner = get_group_id(1) * steps * DEPTH; \
    a += get_group_id(2) * a_batch_step * ELEMENT_BYTES; \
    b += get_group_id(2) * b_batch_step * ELEMENT_BYTES; \
    const uint start = (get_group_id(1) * get_num_groups(2) + get_group_id(2)) * rows * columns;

#define COPY_STEP(step) \
    if ((step) < steps) { \
        const uint stage = shared_start + (uint)(step) % STAGES * STAGE_BYTES; \
        const int along = first_inner + (step) * DEPTH; \
        copy_tile(stage, a, A_INNER_MAJOR, TILE_ROWS, a_pitch, first_row, rows, along, inner); \
        copy_tile(stage + A_BYTES, b, B_INNER_MAJOR, TILE_COLUMNS, b_pitch, first_column, columns, along, inner); \
    } \
    asm volatile("cp.async.commit_group;");

// A thread holds its sums as pairs of neighbours: pair p is at PAIR_ROW(p), PAIR_COLUMN(p).
#if HALF_RESULT
// The pairs go through shared memory, from where whole runs are stored.
#define LINE_WORDS (TILE_COLUMNS / 2 + 4)
#define LINE_RUNS (TILE_COLUMNS / 2 / RUN_WORDS)
#define STORE_RESULTS(sums, pairs) \
    barrier(CLK_LOCAL_MEM_FENCE); \
    UNROLLED for (int p = 0; p < pairs; p++) \
        ((__local uint *)memory)[PAIR_ROW(p) * LINE_WORDS + PAIR_COLUMN(p) / 2] = pack(sums[2 * p], sums[2 * p + 1]); \
    barrier(CLK_LOCAL_MEM_FENCE); \
    if (columns % 8 == 0) { \
        UNROLLED for (int more = 0; more < TILE_ROWS * LINE_RUNS; more += THREADS) { \
            const int row = (thread + more) / LINE_RUNS, word = (thread + more) % LINE_RUNS * RUN_WORDS; \
            const uint4 chunk = memory[(row * LINE_WORDS + word) / 4]; \
            const uint words[] = {word % 4 ? chunk.z : chunk.x, word % 4 ? chunk.w : chunk.y, chunk.z, chunk.w}; \
            if (IS_INSIDE(first_row + row, first_column + word * 2)) \
                STORE_RUN(start + (uint)(first_row + row) * columns + first_column + word * 2, words); \
        } \
    } else { STORE_UNALIGNED }
#ifdef TAIL_PARAMETERS
#define STORE_UNALIGNED
#else
#define STORE_UNALIGNED \
    for (int place = thread; place < TILE_ROWS * TILE_COLUMNS; place += THREADS) { \
        const int row = place / TILE_COLUMNS, column = place % TILE_COLUMNS; \
        if (IS_INSIDE(first_row + row, first_column + column)) \
            ((__global ushort *)result)[start + (uint)(first_row + row) * columns + first_column + column] = \
                ((__local ushort *)memory)[row * LINE_WORDS * 2 + column]; \
    }
#endif
#else
#define STORE_RESULTS(sums, pairs) \
    UNROLLED for (int p = 0; p < pairs; p++) { \
        const int row = first_row + PAIR_ROW(p), column = first_column + PAIR_COLUMN(p); \
        __global float *place = (__global float *)result + (start + (uint)row * columns + column); \
        if (row < rows && column < columns) { \
            if (columns % 2 == 0) { \
                float2 both; \
                both.x = sums[2 * p], both.y = sums[2 * p + 1]; \
                *(__global float2 *)place = both; \
            } else { \
                place[0] = sums[2 * p]; \
                if (column + 1 < columns) place[1] = sums[2 * p + 1]; \
            } \
        } \
    }
#endif
