// A product of 16-bit floats on Hopper: each warpgroup of 128 threads multiplies 64 rows of the tile.
//
// Also defined before this text: IN_FLIGHT, how many steps' products may still run when the next
// step starts, and MULTIPLY and FINISH, whose operand lists depend on TILE_COLUMNS.
//
// The driver's compiler refuses these instructions, since it doesn't target sm_90a. So they are
// written as comments that begin with HOPPER, and uncommented in the PTX.

#define AHEAD (STAGES - 1 - IN_FLIGHT)
#define PAIR_ROW(p) (thread / 32 * 16 + (p) % 2 * 8 + lane / 4)
#define PAIR_COLUMN(p) ((p) / 2 * 8 + lane % 4 * 2)

__kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))
void run(BUFFERS, SIZES)
{
    SKIP_FIRST_BUILD;
    FIND_TILE
    float sums[TILE_COLUMNS / 2];
    UNROLLED for (int i = 0; i < TILE_COLUMNS / 2; i++) sums[i] = 0;
    UNROLLED for (int step = 0; step < AHEAD; step++) { COPY_STEP(step) }
    for (int step = 0; step < steps; step++) {
        asm volatile("cp.async.wait_group %0; fence.proxy.async.shared::cta;" :: "n"(AHEAD - 1) : "memory");
        barrier(CLK_LOCAL_MEM_FENCE);
        const uint current = shared_start + (uint)step % STAGES * STAGE_BYTES;
        asm volatile("//HOPPER wgmma.fence.sync.aligned;" ::: "memory");
        UNROLLED for (int k = 0; k < 4; k++)
            MULTIPLY(sums, DESCRIPTOR(current + thread / 128 * 8192, A_INNER_MAJOR, k),
                     DESCRIPTOR(current + A_BYTES, B_INNER_MAJOR, k));
        asm volatile("//HOPPER wgmma.commit_group.sync.aligned;" ::: "memory");
        COPY_STEP(step + AHEAD)
        asm volatile("//HOPPER wgmma.wait_group.sync.aligned %0;" :: "n"(IN_FLIGHT) : "memory");
    }
    FINISH(sums);
    STORE_RESULTS(sums, TILE_COLUMNS / 4)
}
