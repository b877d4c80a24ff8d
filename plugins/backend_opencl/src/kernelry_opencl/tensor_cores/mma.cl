// A float16 or tf32 product from Ampere on: four warps, each with a quarter of the tile.

#define ROW_BLOCKS (TILE_ROWS / 32)
#define COLUMN_BLOCKS (TILE_COLUMNS / 16)
#define WARP_ROW (thread / 64 * (TILE_ROWS / 2))
#define WARP_COLUMN (thread / 32 % 2 * (TILE_COLUMNS / 2))
#define PAIR_ROW(p) (WARP_ROW + (p) / 2 / COLUMN_BLOCKS * 16 + (p) % 2 * 8 + lane / 4)
#define PAIR_COLUMN(p) (WARP_COLUMN + (p) / 2 % COLUMN_BLOCKS * 8 + lane % 4 * 2)

inline uint address_of(uint tile, bool inner_major, uint outer, uint along)
{
    const uint line = inner_major ? outer : outer / DEPTH * DEPTH + along;
    const uint place = inner_major ? along : outer % DEPTH;
    return tile + SWIZZLED(line, place / CHUNK) + place % CHUNK * ELEMENT_BYTES;
}

// Load four fragments of 8 rows by one chunk: the second is 8 rows on, the last two a chunk on.
inline void load_fragments(uint *to, uint tile, bool inner_major, uint outer, uint along)
{
    const uint lane = get_local_id(0) % 32;
#if ELEMENT_BYTES == 2
    outer += lane / 8 % 2 * 8, along += lane / 16 * 8;
    if (inner_major)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
            : "r"(address_of(tile, true, outer + lane % 8, along)));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
            : "r"(address_of(tile, false, outer, along + lane % 8)));
#else
    UNROLLED for (int i = 0; i < 4; i++) {
        float value;
        asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value)
            : "r"(address_of(tile, inner_major, outer + i % 2 * 8 + lane / 4, along + i / 2 * 4 + lane % 4)));
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(to[i]) : "f"(value));
    }
#endif
}

#if ELEMENT_BYTES == 2
#define INSTRUCTION "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
#else
#define INSTRUCTION "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
#endif

__kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))
void run(BUFFERS, SIZES)
{
    FIND_TILE
    float sums[ROW_BLOCKS * COLUMN_BLOCKS * 4];
    UNROLLED for (int i = 0; i < ROW_BLOCKS * COLUMN_BLOCKS * 4; i++) sums[i] = 0;
    UNROLLED for (int step = 0; step < STAGES - 1; step++) { COPY_STEP(step) }
    for (int step = 0; step < steps; step++) {
        asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
        barrier(CLK_LOCAL_MEM_FENCE);
        COPY_STEP(step + STAGES - 1)
        const uint current = shared_start + (uint)step % STAGES * STAGE_BYTES;
        UNROLLED for (int along = 0; along < DEPTH; along += 2 * CHUNK) {
            uint left[ROW_BLOCKS][4], right[COLUMN_BLOCKS / 2][4];
            UNROLLED for (int i = 0; i < ROW_BLOCKS; i++)
                load_fragments(left[i], current, A_INNER_MAJOR, WARP_ROW + i * 16, along);
            UNROLLED for (int j = 0; j < COLUMN_BLOCKS / 2; j++)
                load_fragments(right[j], current + A_BYTES, B_INNER_MAJOR, WARP_COLUMN + j * 16, along);
            UNROLLED for (int block = 0; block < ROW_BLOCKS * COLUMN_BLOCKS; block++) {
                const int i = block / COLUMN_BLOCKS, j = block % COLUMN_BLOCKS;
                asm volatile(INSTRUCTION "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                    : "+f"(sums[4 * block]), "+f"(sums[4 * block + 1]), "+f"(sums[4 * block + 2]), "+f"(sums[4 * block + 3])
                    : "r"(left[i][0]), "r"(left[i][1]), "r"(left[i][2]), "r"(left[i][3]),
                      "r"(right[j / 2][j % 2]), "r"(right[j / 2][j % 2 + 2]));
            }
        }
    }
    STORE_RESULTS(sums, ROW_BLOCKS * COLUMN_BLOCKS * 2)
}
