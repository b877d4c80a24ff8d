// A 16-bit product on Hopper in groups that stay on their multiprocessors, tile after tile. Two
// warps feed a ring of stages through the copy engine (TMA), and two warpgroups multiply.
//
// Also defined before this text: MULTIPLY and FINISH, as for wgmma.cl, and TAKE_TURNS. If that is 0,
// each warpgroup has half the rows of every tile. If 1, each has every other tile, and writes one
// out while the other multiplies. The result's columns must be a multiple of 8.

#define MULTIPLIERS 256
#define OWN_ROWS (TAKE_TURNS ? TILE_ROWS : TILE_ROWS / 2)
#define STRIPS (OWN_ROWS / 64)
#define STRIP_SUMS (TILE_COLUMNS / 2)

// After the ring: 16 lines for each multiplying warp's results, two tensor maps, and the barriers.
#define LINES_START (STAGES * STAGE_BYTES)
#define MAPS_START (LINES_START + MULTIPLIERS / 32 * 2048)
#define BARRIERS_START (MAPS_START + 256)
#define FILLED(stage) (shared_start + BARRIERS_START + (stage) * 16)
#define EMPTIED(stage) (FILLED(stage) + 8)
#define NEXT_STAGE if (++stage == STAGES) stage = 0, phase ^= 1;
#define SYNC_WARP asm volatile("bar.warp.sync -1;" ::: "memory")

// A job is one tile of one split of one matrix.
#define FIND_JOB \
    const uint part = job / tiles, matrix = part % batch; \
    const int first_inner = part / batch * steps * DEPTH; \
    PLACE_TILE(job % tiles)

// A wait that never ends would hang the GPU, so it gives up with an error after some seconds.
inline void wait_for(uint barrier, uint phase)
{
    asm volatile("{ .reg .pred p; .reg .u32 tries; mov.u32 tries, 0;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
        "add.u32 tries, tries, 1; setp.lt.u32 p, tries, 0x4000000; @p bra again; trap;\n"
        "done: }" :: "r"(barrier), "r"(phase) : "memory");
}

inline void arrive(uint barrier)
{
    if (get_local_id(0) % 32 == 0)
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

#define SET_FIELD(field, values, ...) \
    asm volatile("//HOPPER tensormap.replace.tile." field " [%0], " values ";" :: "r"(draft), __VA_ARGS__ : "memory")

// Describe an operand to the copy engine. OpenCL tells the host no addresses, so a warp does it.
inline void make_map(
    __global uchar *map, uint draft, __global const uchar *source, uint length, uint lines,
    uint matrices, uint pitch, uint box_lines)
{
    asm volatile("st.shared.u32 [%0], 0;" :: "r"(draft + (uint)get_local_id(0) % 32 * 4) : "memory");
    SYNC_WARP;
    if (get_local_id(0) % 32 == 0) {
        SET_FIELD("global_address.shared::cta.b1024.b64", "%1", "l"(source));
        SET_FIELD("rank.shared::cta.b1024.b32", "%1", "n"(2));
        SET_FIELD("elemtype.shared::cta.b1024.b32", "%1", "n"(6));  // float16, for any 16 bits
        SET_FIELD("swizzle_mode.shared::cta.b1024.b32", "%1", "n"(3));  // 128 bytes
        SET_FIELD("global_stride.shared::cta.b1024.b64", "0, %1", "l"((ulong)pitch * 2));
        SET_FIELD("global_stride.shared::cta.b1024.b64", "1, %1", "l"((ulong)pitch * lines * 2));
#define SET_AXIS(axis, size, box) \
        SET_FIELD("global_dim.shared::cta.b1024.b32", #axis ", %1", "r"(size)); \
        SET_FIELD("box_dim.shared::cta.b1024.b32", #axis ", %1", "r"(box)); \
        SET_FIELD("element_stride.shared::cta.b1024.b32", #axis ", %1", "r"(1));
        SET_AXIS(0, length, DEPTH)
        SET_AXIS(1, lines, box_lines)
        SET_AXIS(2, matrices, 1)
    }
    SYNC_WARP;
    asm volatile("//HOPPER tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
        :: "l"(map), "r"(draft) : "memory");
    asm volatile("//HOPPER fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(map) : "memory");
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

inline void copy_box(uint target, __global const uchar *map, int place, int line, int matrix, uint barrier)
{
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
        :: "r"(target), "l"(map), "r"(place), "r"(line), "r"(matrix), "r"(barrier) : "memory");
}

// Sum i of a warpgroup's thread belongs to a block of 16 rows by 64 columns, i / 32, of its warp.
#define BLOCKS (STRIPS * TILE_COLUMNS / 64)
#define BLOCK_ROW(block) (row + (block) / (TILE_COLUMNS / 64) * 64)
#define BLOCK_COLUMN(block) (column + (block) % (TILE_COLUMNS / 64) * 64)

#if HALF_RESULT
// Pass a block through shared memory, which leaves each thread with runs of RUN_WORDS words.
inline void regroup(uint *words, const float *sums, uint lines)
{
    const int lane = get_local_id(0) % 32;
    SYNC_WARP;
    UNROLLED for (int pair = 0; pair < 4; pair++) {
        const float *own = sums + pair * 8;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
            :: "r"(lines + SWIZZLED(lane % 16, pair * 2 + lane / 16)), "r"(pack(own[0], own[1])),
               "r"(pack(own[2], own[3])), "r"(pack(own[4], own[5])), "r"(pack(own[6], own[7])) : "memory");
    }
    SYNC_WARP;
    UNROLLED for (int i = 0; i < 16; i += RUN_WORDS) {
        const uint word = i * 32 + lane * RUN_WORDS, place = lines + SWIZZLED(word / 32, word % 32 / 4) + word % 4 * 4;
#if RUN_WORDS == 4
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
            : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3]) : "r"(place) : "memory");
#else
        asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(words[i]), "=r"(words[i + 1]) : "r"(place) : "memory");
#endif
    }
}

// All blocks are regrouped first, so that the loads of a tail can all be under way at once.
#define STORE_BLOCKS \
    uint words[BLOCKS * 16]; \
    UNROLLED for (int block = 0; block < BLOCKS; block++) \
        regroup(words + block * 16, sums + block * 32, shared_start + LINES_START + warp * 2048); \
    UNROLLED for (int i = 0; i < BLOCKS * 16; i += RUN_WORDS) { \
        const int line = BLOCK_ROW(i / 16) + i % 16 + lane * RUN_WORDS / 32; \
        const int at = BLOCK_COLUMN(i / 16) + lane * RUN_WORDS % 32 * 2; \
        if (IS_INSIDE(line, at)) STORE_RUN(start + (uint)line * columns + at, words + i); \
    }
#else
#define STORE_BLOCKS \
    UNROLLED for (int i = 0; i < BLOCKS * 32; i += 2) { \
        const int line = BLOCK_ROW(i / 32) + i / 2 % 2 * 8 + lane / 4; \
        const int at = BLOCK_COLUMN(i / 32) + i % 32 / 4 * 8 + lane % 4 * 2; \
        float2 both; \
        both.x = sums[i], both.y = sums[i + 1]; \
        if (IS_INSIDE(line, at)) ((__global float2 *)result)[(start + (uint)line * columns + at) / 2] = both; \
    }
#endif

__kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))
void run(BUFFERS, __global uchar *maps, SIZES, int splits, int batch)
{
    SKIP_FIRST_BUILD;
    __local uint4 memory[BARRIERS_START / 16 + STAGES] __attribute__((aligned(1024)));
    const uint shared_start = (uint)(size_t)memory;
    const int thread = get_local_id(0), lane = thread % 32;
    // The shuffle shows the compiler that a warp's threads all take the same branches.
    int warp = thread / 32;
    asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(warp));
    const uint tiles = ((rows + TILE_ROWS - 1) / TILE_ROWS) * ((columns + TILE_COLUMNS - 1) / TILE_COLUMNS);
    const uint jobs = tiles * splits * batch, groups = get_num_groups(0);
    const bool feeds_a = warp == MULTIPLIERS / 32, feeds = feeds_a || warp == MULTIPLIERS / 32 + 1;
    const bool inner_major = feeds_a ? A_INNER_MAJOR : B_INNER_MAJOR;
    const bool batched = feeds_a ? a_batch_step : b_batch_step;
    const int extent = feeds_a ? TILE_ROWS : TILE_COLUMNS, outer = feeds_a ? rows : columns;
    __global uchar *map = maps + (get_group_id(0) * 2 + feeds_a) * 128;
    if (thread < STAGES) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 2;" :: "r"(FILLED(thread)) : "memory");
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(EMPTIED(thread)), "n"(TAKE_TURNS ? 4 : 8) : "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    if (feeds)
        make_map(map, shared_start + MAPS_START + feeds_a * 128, feeds_a ? a : b, inner_major ? inner : outer,
            inner_major ? outer : inner, batched ? batch : 1, feeds_a ? a_pitch : b_pitch, inner_major ? extent : DEPTH);
    barrier(CLK_LOCAL_MEM_FENCE);

    uint stage = 0, phase = 0;
    if (warp >= MULTIPLIERS / 32) {
        asm volatile("//HOPPER setmaxnreg.dec.sync.aligned.u32 40;");
        if (feeds && lane == 0)
            for (uint job = get_group_id(0); job < jobs; job += groups) {
                FIND_JOB
                const int first = feeds_a ? first_row : first_column, own_matrix = batched ? matrix : 0;
                for (int along = first_inner; along < first_inner + steps * DEPTH; along += DEPTH) {
                    const uint target = shared_start + stage * STAGE_BYTES + (feeds_a ? 0 : A_BYTES);
                    wait_for(EMPTIED(stage), phase ^ 1);
                    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                        :: "r"(FILLED(stage)), "r"(extent * 128) : "memory");
                    if (inner_major)
                        copy_box(target, map, along, first, own_matrix, FILLED(stage));
                    else
                        for (int more = 0; more < extent; more += DEPTH)
                            copy_box(target + more * 128, map, first + more, along, own_matrix, FILLED(stage));
                    NEXT_STAGE
                }
            }
    } else {
        asm volatile("//HOPPER setmaxnreg.inc.sync.aligned.u32 232;");
        const uint team = warp / 4, first_strip = TAKE_TURNS ? 0 : team * STRIPS;
        for (uint turn = TAKE_TURNS * team; get_group_id(0) + turn * groups < jobs; turn += 1 + TAKE_TURNS) {
            const uint job = get_group_id(0) + turn * groups;
            float sums[STRIPS * STRIP_SUMS];
            UNROLLED for (int i = 0; i < STRIPS * STRIP_SUMS; i++) sums[i] = 0;
            stage = turn * steps % STAGES, phase = turn * steps / STAGES % 2;
            // A phase is one bit, so a team must not look at the ring while the other is rounds behind.
            if (TAKE_TURNS && turn) asm volatile("bar.sync %0, 256;" :: "r"(1 + team) : "memory");
            uint previous = 0;
            _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
                const uint current = shared_start + stage * STAGE_BYTES;
                wait_for(FILLED(stage), phase);
                asm volatile("//HOPPER wgmma.fence.sync.aligned;" ::: "memory");
                UNROLLED for (int k = 0; k < 4; k++)
                    UNROLLED for (int strip = 0; strip < STRIPS; strip++)
                        MULTIPLY(sums + strip * STRIP_SUMS,
                                 DESCRIPTOR(current + (first_strip + strip) * 8192, A_INNER_MAJOR, k),
                                 DESCRIPTOR(current + A_BYTES, B_INNER_MAJOR, k));
                asm volatile("//HOPPER wgmma.commit_group.sync.aligned;" ::: "memory");
                asm volatile("//HOPPER wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (step) arrive(EMPTIED(previous));
                previous = stage;
                NEXT_STAGE
            }
            if (TAKE_TURNS && job + groups < jobs) asm volatile("bar.arrive %0, 256;" :: "r"(2 - team) : "memory");
            UNROLLED for (int strip = 0; strip < STRIPS; strip++) FINISH(sums + strip * STRIP_SUMS);
            arrive(EMPTIED(previous));
            FIND_JOB
            const int row = first_row + first_strip * 64 + warp % 4 * 16, column = first_column;
            const uint start = part * rows * columns;
            STORE_BLOCKS
        }
    }
}
