// The arithmetic of AdamW, shared by the CUDA and the host build. It includes nothing, so that NVRTC needs no toolkit.

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define MATH(name) name
#else
#define INLINE inline __attribute__((always_inline))
#define MATH(name) __builtin_##name
#endif

using i64 = long long;
using u32 = unsigned int;
using f32 = float;
struct bf16 {
    unsigned short bits;
};

// Describes one parameter. _TABLE_ENTRY in table.py is the same record.
struct TableEntry {
    void *weight, *gradient, *exp_avg, *exp_avg_sq;
    const float* steps_done;
    i64 size;
    i64 first_chunk;  // The number of chunks in all earlier entries.
    u32 noise_seed, noise_offset;
    float learning_rate, weight_decay, epsilon;
    float one_minus_beta1, one_minus_beta2;  // 1 - beta, rounded once.
    float log_beta1, log_beta2;
};

// A piece of at most CHUNK_SIZE elements of one tensor: the work of a CUDA block, or of one iteration of a CPU thread.
struct Chunk {
    const TableEntry* entry;
    i64 start;
    int size;
};

// Finds a chunk by binary search. Chunks are numbered through all the entries of the table.
INLINE Chunk find_chunk(const TableEntry* table, int num_entries, i64 chunk_index) {
    int low = 0;
    int high = num_entries - 1;
    while (low < high) {
        const int middle = (low + high + 1) / 2;
        if (table[middle].first_chunk <= chunk_index) low = middle;
        else high = middle - 1;
    }
    const i64 start = (chunk_index - table[low].first_chunk) * CHUNK_SIZE;
    const i64 remaining = table[low].size - start;
    return {table + low, start, int(remaining < CHUNK_SIZE ? remaining : CHUNK_SIZE)};
}

// A one-to-one 32-bit hash, with the constants of Chris Wellons' lowbias32. portable.py has the same.
INLINE u32 hash32(u32 x) {
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return x ^ (x >> 16);
}

union FloatBits {
    float value;
    u32 bits;
};

INLINE float to_float(float value) { return value; }

INLINE float to_float(bf16 value) {
    FloatBits word;
    word.bits = u32(value.bits) << 16;
    return word.value;
}

INLINE void store(float& target, float value, u32) { target = value; }

// Rounds stochastically: noise that is added to the 16 bits that are cut off carries into the kept ones with a
// probability equal to the fraction that would be lost.
INLINE void store(bf16& target, float value, u32 noise) {
    FloatBits word;
    word.value = value;
    target.bits = (word.bits + (noise & 0xffff)) >> 16;
}

// One step on one chunk. The constructor computes what all its elements share, and `apply` updates one element.
struct AdamWStep {
    float grad_scale, one_minus_beta1, one_minus_beta2, step_size, rsqrt_bias_correction2, epsilon, decay;
    u32 weight_counter, moment_counter;

    INLINE AdamWStep(const Chunk& chunk, float factor) {
        const TableEntry& entry = *chunk.entry;
        const float step = *entry.steps_done + 1;
        grad_scale = factor;
        one_minus_beta1 = entry.one_minus_beta1;
        one_minus_beta2 = entry.one_minus_beta2;
        // The bias corrections are 1 - beta^step. expm1 gives that without the cancellation that would cost the
        // first steps half of their digits.
        step_size = entry.learning_rate / -MATH(expm1f)(step * entry.log_beta1);
        rsqrt_bias_correction2 = 1 / MATH(sqrtf)(-MATH(expm1f)(step * entry.log_beta2));
        epsilon = entry.epsilon;
        decay = entry.learning_rate * entry.weight_decay;
        // The noise depends on the seed, the tensor, the step and the index in the unsharded tensor, and on no state.
        const u32 key = hash32(hash32(u32(step)) ^ entry.noise_seed);
        const u32 first_index = entry.noise_offset + u32(chunk.start);
        weight_counter = key + first_index;
        moment_counter = hash32(key) + first_index;
    }

    // W, G and M are the types of the weight, the gradient and the moments. The arithmetic is always in fp32.
    template <class W, class G, class M>
    INLINE void apply(int index, W& weight, G gradient, M& exp_avg, M& exp_avg_sq) const {
        const float g = to_float(gradient) * grad_scale;
        const float w = to_float(weight);
        const float m = to_float(exp_avg) + one_minus_beta1 * (g - to_float(exp_avg));
        const float v = to_float(exp_avg_sq) + one_minus_beta2 * (g * g - to_float(exp_avg_sq));
        const float change = decay * w + step_size * m / (MATH(sqrtf)(v) * rsqrt_bias_correction2 + epsilon);
        const u32 moment_noise = hash32(moment_counter + index);
        store(weight, w - change, hash32(weight_counter + index));
        store(exp_avg, m, moment_noise);
        store(exp_avg_sq, v, moment_noise >> 16);
    }
};

// The types of weights, gradients and moments. LAYOUTS in table.py lists the same.
#define FOR_EACH_LAYOUT(X) \
    X(f32, f32, f32) X(f32, f32, bf16) X(bf16, bf16, f32) X(bf16, bf16, bf16) X(bf16, f32, f32) X(bf16, f32, bf16)
