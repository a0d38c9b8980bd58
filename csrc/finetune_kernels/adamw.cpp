// The host build: the same table, chunks and arithmetic, on OpenMP threads and SIMD lanes.

#include "adamw.h"

template <class W, class G, class M>
static void update(const Entry* table, int entries, const float* gradient_factor, i64 chunks, int threads) {
    const float factor = *gradient_factor;
    if (factor != factor) return;  // The gradients are not finite.
#pragma omp parallel for num_threads(threads) schedule(dynamic, 16) if (chunks > 16)
    for (i64 number = 0; number < chunks; number++) {
        const Chunk chunk = find_chunk(table, entries, number);
        const Update rule(chunk, factor);
        W* __restrict__ weight = static_cast<W*>(chunk.entry->weight) + chunk.start;
        const G* __restrict__ gradient = static_cast<const G*>(chunk.entry->gradient) + chunk.start;
        M* __restrict__ mean = static_cast<M*>(chunk.entry->mean) + chunk.start;
        M* __restrict__ square = static_cast<M*>(chunk.entry->square) + chunk.start;
#pragma GCC ivdep
        for (int at = 0; at < chunk.size; at++) rule.apply(at, weight[at], gradient[at], mean[at], square[at]);
    }
}

template <class G>
static void sum_squares(const Entry* table, int entries, float* sums, i64 chunks, int threads) {
    constexpr int LANES = 32;  // Independent sums, which vectorise without a licence to reorder.
#pragma omp parallel for num_threads(threads) schedule(dynamic, 16) if (chunks > 16)
    for (i64 number = 0; number < chunks; number++) {
        const Chunk chunk = find_chunk(table, entries, number);
        const G* gradient = static_cast<const G*>(chunk.entry->gradient) + chunk.start;
        float of_lane[LANES] = {}, sum = 0;
        int at = 0;
        for (; at + LANES <= chunk.size; at += LANES)
            for (int i = 0; i < LANES; i++) of_lane[i] += widen(gradient[at + i]) * widen(gradient[at + i]);
        for (; at < chunk.size; at++) sum += widen(gradient[at]) * widen(gradient[at]);
        for (float part : of_lane) sum += part;
        sums[number] = sum;
    }
}

#define UPDATE(W, G, M)                                                                                              \
    extern "C" void update_##W##_##G##_##M(const Entry* table, int entries, const float* factor, i64 chunks, int threads) { \
        update<W, G, M>(table, entries, factor, chunks, threads);                                                    \
    }
#define SUM_SQUARES(G)                                                                                   \
    extern "C" void sum_squares_##G(const Entry* table, int entries, float* sums, i64 chunks, int threads) { \
        sum_squares<G>(table, entries, sums, chunks, threads);                                           \
    }

FOR_EACH_LAYOUT(UPDATE)
SUM_SQUARES(f32)
SUM_SQUARES(bf16)
