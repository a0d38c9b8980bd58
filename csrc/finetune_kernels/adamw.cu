// The CUDA kernels. A block takes one chunk, so that one launch covers every tensor of a layout.

#include "adamw.h"

template <class T, int N>
struct alignas(16) Pack {
    T items[N];
};

INLINE bool is_aligned(const void* address) { return (reinterpret_cast<unsigned long long>(address) & 15) == 0; }

template <class W, class G, class M>
INLINE void update(const Entry* table, int entries, const float* gradient_factor) {
    const float factor = *gradient_factor;
    if (factor != factor) return;  // The gradients are not finite.
    const Chunk chunk = find_chunk(table, entries, blockIdx.x);
    const Update rule(chunk, factor);
    W* __restrict__ weight = static_cast<W*>(chunk.entry->weight) + chunk.start;
    const G* __restrict__ gradient = static_cast<const G*>(chunk.entry->gradient) + chunk.start;
    M* __restrict__ mean = static_cast<M*>(chunk.entry->mean) + chunk.start;
    M* __restrict__ square = static_cast<M*>(chunk.entry->square) + chunk.start;

    // As many elements as make 16 bytes of the narrowest type.
    constexpr int N = sizeof(W) == 2 || sizeof(M) == 2 ? 8 : 4;
    const bool aligned = is_aligned(weight) && is_aligned(gradient) && is_aligned(mean) && is_aligned(square);
    const int packs = aligned ? chunk.size / N : 0;
    for (int at = threadIdx.x; at < packs; at += THREADS) {
        auto w = reinterpret_cast<Pack<W, N>*>(weight)[at];
        const auto g = reinterpret_cast<const Pack<G, N>*>(gradient)[at];
        auto m = reinterpret_cast<Pack<M, N>*>(mean)[at];
        auto v = reinterpret_cast<Pack<M, N>*>(square)[at];
#pragma unroll
        for (int i = 0; i < N; i++) rule.apply(at * N + i, w.items[i], g.items[i], m.items[i], v.items[i]);
        reinterpret_cast<Pack<W, N>*>(weight)[at] = w;
        reinterpret_cast<Pack<M, N>*>(mean)[at] = m;
        reinterpret_cast<Pack<M, N>*>(square)[at] = v;
    }
    for (int at = packs * N + threadIdx.x; at < chunk.size; at += THREADS)
        rule.apply(at, weight[at], gradient[at], mean[at], square[at]);
}

// One sum for each chunk and no atomics, so that the norm is the same on every run and every replica.
template <class G>
INLINE void sum_squares(const Entry* table, int entries, float* sums) {
    const Chunk chunk = find_chunk(table, entries, blockIdx.x);
    const G* __restrict__ gradient = static_cast<const G*>(chunk.entry->gradient) + chunk.start;
    constexpr int N = 16 / sizeof(G);
    const int packs = is_aligned(gradient) ? chunk.size / N : 0;
    float sum = 0;
#pragma unroll 4
    for (int at = threadIdx.x; at < packs; at += THREADS) {
        const auto g = reinterpret_cast<const Pack<G, N>*>(gradient)[at];
#pragma unroll
        for (int i = 0; i < N; i++) sum += widen(g.items[i]) * widen(g.items[i]);
    }
    for (int at = packs * N + threadIdx.x; at < chunk.size; at += THREADS) sum += widen(gradient[at]) * widen(gradient[at]);

    __shared__ float of_warp[THREADS / 32];
    for (int distance = 16; distance; distance /= 2) sum += __shfl_down_sync(0xffffffff, sum, distance);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < THREADS / 32; warp++) sum += of_warp[warp];
        sums[blockIdx.x] = sum;
    }
}

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
#define UPDATE(W, G, M) \
    KERNEL update_##W##_##G##_##M(const Entry* table, int entries, const float* factor) { update<W, G, M>(table, entries, factor); }
#define SUM_SQUARES(G) \
    KERNEL sum_squares_##G(const Entry* table, int entries, float* sums) { sum_squares<G>(table, entries, sums); }

FOR_EACH_LAYOUT(UPDATE)
SUM_SQUARES(f32)
SUM_SQUARES(bf16)
