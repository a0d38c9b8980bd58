// The CUDA kernels. A block takes one chunk, so that one launch covers every tensor of a layout.

#include "adamw.h"

// N elements that are loaded and stored 16 bytes at a time.
template <class T, int N>
struct alignas(16) Vector {
    T items[N];
};

INLINE bool is_aligned(const void* address) { return (reinterpret_cast<unsigned long long>(address) & 15) == 0; }

template <class W, class G, class M>
INLINE void update(const TableEntry* table, int num_entries, const float* grad_scale) {
    const float factor = *grad_scale;
    if (factor != factor) return;  // The gradients are not finite.
    const Chunk chunk = find_chunk(table, num_entries, blockIdx.x);
    const AdamWStep adamw(chunk, factor);
    W* __restrict__ weight = static_cast<W*>(chunk.entry->weight) + chunk.start;
    const G* __restrict__ gradient = static_cast<const G*>(chunk.entry->gradient) + chunk.start;
    M* __restrict__ exp_avg = static_cast<M*>(chunk.entry->exp_avg) + chunk.start;
    M* __restrict__ exp_avg_sq = static_cast<M*>(chunk.entry->exp_avg_sq) + chunk.start;

    // As many elements as make 16 bytes of the narrowest type.
    constexpr int N = sizeof(W) == 2 || sizeof(M) == 2 ? 8 : 4;
    const bool aligned = is_aligned(weight) && is_aligned(gradient) && is_aligned(exp_avg) && is_aligned(exp_avg_sq);
    // With a signed index the compiler needs up to 90 registers a thread, which halves the occupancy.
    const u32 num_vectors = aligned ? chunk.size / N : 0;
    for (u32 index = threadIdx.x; index < num_vectors; index += THREADS) {
        auto w = reinterpret_cast<Vector<W, N>*>(weight)[index];
        const auto g = reinterpret_cast<const Vector<G, N>*>(gradient)[index];
        auto m = reinterpret_cast<Vector<M, N>*>(exp_avg)[index];
        auto v = reinterpret_cast<Vector<M, N>*>(exp_avg_sq)[index];
#pragma unroll
        for (int i = 0; i < N; i++) adamw.apply(index * N + i, w.items[i], g.items[i], m.items[i], v.items[i]);
        reinterpret_cast<Vector<W, N>*>(weight)[index] = w;
        reinterpret_cast<Vector<M, N>*>(exp_avg)[index] = m;
        reinterpret_cast<Vector<M, N>*>(exp_avg_sq)[index] = v;
    }
    // This takes the tail, or all of a chunk that is not aligned.
    for (int index = num_vectors * N + threadIdx.x; index < chunk.size; index += THREADS)
        adamw.apply(index, weight[index], gradient[index], exp_avg[index], exp_avg_sq[index]);
}

// Writes the sum of the squared gradients of each chunk. With no atomics, the norm is the same on every run and replica.
template <class G>
INLINE void sum_squares(const TableEntry* table, int num_entries, float* chunk_sums) {
    const Chunk chunk = find_chunk(table, num_entries, blockIdx.x);
    const G* __restrict__ gradient = static_cast<const G*>(chunk.entry->gradient) + chunk.start;
    constexpr int N = 16 / sizeof(G);
    const int num_vectors = is_aligned(gradient) ? chunk.size / N : 0;
    float sum = 0;
#pragma unroll 4
    for (int index = threadIdx.x; index < num_vectors; index += THREADS) {
        const auto g = reinterpret_cast<const Vector<G, N>*>(gradient)[index];
#pragma unroll
        for (int i = 0; i < N; i++) sum += to_float(g.items[i]) * to_float(g.items[i]);
    }
    for (int index = num_vectors * N + threadIdx.x; index < chunk.size; index += THREADS)
        sum += to_float(gradient[index]) * to_float(gradient[index]);

    __shared__ float warp_sums[THREADS / 32];
    for (int offset = 16; offset; offset /= 2) sum += __shfl_down_sync(0xffffffff, sum, offset);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < THREADS / 32; warp++) sum += warp_sums[warp];
        chunk_sums[blockIdx.x] = sum;
    }
}

// The entry points, such as update_bf16_bf16_f32, which cuda.py launches by name.
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
#define UPDATE(W, G, M)                                                                            \
    KERNEL update_##W##_##G##_##M(const TableEntry* table, int num_entries, const float* factor) { \
        update<W, G, M>(table, num_entries, factor);                                               \
    }
#define SUM_SQUARES(G)                                                                    \
    KERNEL sum_squares_##G(const TableEntry* table, int num_entries, float* chunk_sums) { \
        sum_squares<G>(table, num_entries, chunk_sums);                                   \
    }

FOR_EACH_LAYOUT(UPDATE)
SUM_SQUARES(f32)
SUM_SQUARES(bf16)
