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

// One tensor. ENTRY in table.py is the same record.
struct Entry {
    void *weight, *gradient, *mean, *square;
    const float* steps_done;
    i64 size, first_chunk;
    u32 noise_salt, noise_offset;
    float learning_rate, weight_decay, epsilon;
    float mean_rate, square_rate;  // 1 - beta, rounded once.
    float log_beta1, log_beta2;
};

// A piece of at most CHUNK elements of one tensor: the work of a CUDA block, or of one turn of a host thread.
struct Chunk {
    const Entry* entry;
    i64 start;
    int size;
};

INLINE Chunk find_chunk(const Entry* table, int entries, i64 number) {
    int low = 0, high = entries - 1;
    while (low < high) {
        const int middle = (low + high + 1) / 2;
        if (table[middle].first_chunk <= number) low = middle;
        else high = middle - 1;
    }
    const i64 start = (number - table[low].first_chunk) * CHUNK, left = table[low].size - start;
    return {table + low, start, int(left < CHUNK ? left : CHUNK)};
}

// A one-to-one 32-bit hash, with the constants of Chris Wellons' lowbias32. portable.py has the same.
INLINE u32 scramble(u32 x) {
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return x ^ (x >> 16);
}

union Word {
    float number;
    u32 bits;
};

INLINE float widen(float value) { return value; }

INLINE float widen(bf16 value) {
    Word word;
    word.bits = u32(value.bits) << 16;
    return word.number;
}

INLINE void narrow(float& target, float value, u32) { target = value; }

// Noise in the 16 bits that are cut off carries into the kept ones with a probability equal to the fraction lost.
INLINE void narrow(bf16& target, float value, u32 noise) {
    Word word;
    word.number = value;
    target.bits = (word.bits + (noise & 0xffff)) >> 16;
}

// All that is the same for the elements of one chunk in one step.
struct Update {
    float gradient_factor, mean_rate, square_rate, step_size, root_correction, epsilon, decay;
    u32 weight_counter, moment_counter;

    INLINE Update(const Chunk& chunk, float factor) {
        const Entry& entry = *chunk.entry;
        const float step = *entry.steps_done + 1;
        gradient_factor = factor;
        mean_rate = entry.mean_rate;
        square_rate = entry.square_rate;
        // 1 - beta^step, without the cancellation that would cost the first steps half of their digits.
        step_size = entry.learning_rate / -MATH(expm1f)(step * entry.log_beta1);
        root_correction = 1 / MATH(sqrtf)(-MATH(expm1f)(step * entry.log_beta2));
        epsilon = entry.epsilon;
        decay = entry.learning_rate * entry.weight_decay;
        // The noise depends on the seed, the tensor, the step and the place in the unsharded tensor, and on no state.
        const u32 key = scramble(scramble(u32(step)) ^ entry.noise_salt), place = entry.noise_offset + u32(chunk.start);
        weight_counter = key + place;
        moment_counter = scramble(key) + place;
    }

    template <class W, class G, class M>
    INLINE void apply(int at, W& weight, G gradient, M& mean, M& square) const {
        const float g = widen(gradient) * gradient_factor, w = widen(weight);
        const float m = widen(mean) + mean_rate * (g - widen(mean));
        const float v = widen(square) + square_rate * (g * g - widen(square));
        const float change = decay * w + step_size * m / (MATH(sqrtf)(v) * root_correction + epsilon);
        const u32 moment_noise = scramble(moment_counter + at);
        narrow(weight, w - change, scramble(weight_counter + at));
        narrow(mean, m, moment_noise);
        narrow(square, v, moment_noise >> 16);
    }
};

// The types of weights, gradients and moments. LAYOUTS in table.py lists the same.
#define FOR_EACH_LAYOUT(X) \
    X(f32, f32, f32) X(f32, f32, bf16) X(bf16, bf16, f32) X(bf16, bf16, bf16) X(bf16, f32, f32) X(bf16, f32, bf16)
