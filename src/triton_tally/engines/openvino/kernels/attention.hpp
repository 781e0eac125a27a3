// Causal attention over the paged KV cache, with grouped queries and a sliding window.
//
// As in matmul.hpp, every sum runs in one fixed order, and a position that a token may not see adds an exact zero.
// So a token's result is the same to the bit, wherever its text was cut into steps.
#pragma once

#include <oneapi/tbb/parallel_for.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "vector.hpp"

namespace tally {

constexpr size_t BLOCK_SIZE = 32;  // tokens, as in paged/step.py
constexpr size_t MOST_QUERIES = 32;  // that read the cache together

// Consecutive tokens of one request.
struct Slice {
    size_t first, count;  // among the step's tokens
    size_t start;         // the first one's position
    const int32_t* blocks;
};

// y += x * w for two vectors' worth of columns. It prefetches what lies `ahead` values beyond each row of w.
template <int Count = ROWS>
[[gnu::noinline]] void add_product(int count, Rows x, Rows w, size_t depth, ptrdiff_t ahead, Rows y) {
    if constexpr (Count > 1)
        if (count < Count) return add_product<Count - 1>(count, x, w, depth, ahead, y);
    Vector sum[Count][2];
    UNROLLED for (int row = 0; row < Count; row++)
        UNROLLED for (int v = 0; v < 2; v++) sum[row][v] = load(y[row] + v * LANES);
    for (size_t i = 0; i < depth; i++) {
        UNROLLED for (int v = 0; v < 2; v++) {
            __builtin_prefetch(w[i] + v * LANES + ahead);
            const Vector weights = load(w[i] + v * LANES);
            UNROLLED for (int row = 0; row < Count; row++) sum[row][v] = multiply_add(x[row][i], weights, sum[row][v]);
        }
    }
    UNROLLED for (int row = 0; row < Count; row++)
        UNROLLED for (int v = 0; v < 2; v++) store(y[row] + v * LANES, sum[row][v]);
}

// y [count, width] += x [count, depth] * w [depth, width], where `width` is the stride of w.
inline void add_products(size_t count, Rows x, Rows w, size_t depth, ptrdiff_t ahead, Rows y) {
    for (size_t row = 0; row < count; row += ROWS)
        for (size_t column = 0; column < w.stride; column += 2 * LANES)
            add_product(std::min<size_t>(ROWS, count - row), x.from(row, 0), w.from(0, column), depth, ahead,
                        y.from(row, column));
}

// Turns `length` scores into softmax's numerators, and returns their sum. Only those from `begin` to `end` count.
inline float exponentiate(float* scores, size_t length, size_t begin, size_t end, float scale) {
    std::fill(scores, scores + begin, -INFINITY);
    std::fill(scores + end, scores + length, -INFINITY);
    Vector peaks = load(scores), sums{};
    for (size_t i = LANES; i < length; i += LANES) peaks = maximum(peaks, load(scores + i));
    float peak = peaks[0];
    for (int lane = 1; lane < LANES; lane++) peak = std::max(peak, peaks[lane]);
    for (size_t i = 0; i < length; i += LANES) {
        const Vector numerators = exponential((load(scores + i) - peak) * scale);
        store(scores + i, numerators);
        sums += numerators;
    }
    return total(sums);
}

// One layer's, as structs.py has it. In a block of the cache, each of its KV heads has keys [head_size, BLOCK_SIZE],
// and then values [BLOCK_SIZE, value_size].
struct Attention {
    float* cache;       // this layer's part of block 0
    size_t block_size;  // values in a block, of all layers
    size_t heads, kv_heads, head_size;
    size_t value_size;  // head_size, rounded up to a multiple of 32
    size_t window;      // 0 sees the whole context
    float scale;

    // Each argument has a row for each of the step's tokens, with its heads side by side.
    void run(const std::vector<Slice>& slices, Rows queries, Rows new_keys, Rows new_values, Rows output) const {
        tbb::parallel_for(size_t(0), slices.size() * kv_heads, [&](size_t number) {
            const Slice& slice = slices[number / kv_heads];
            const size_t kv_head = number % kv_heads;
            remember(slice, kv_head, new_keys, new_values);
            tbb::parallel_for(size_t(0), slice.count * group(), MOST_QUERIES,
                              [&](size_t first) { attend(slice, kv_head, first, queries, output); });
        });
    }

private:
    // The query heads that share a KV head. A slice has so many queries for each token.
    size_t group() const { return heads / kv_heads; }

    void remember(const Slice& slice, size_t kv_head, Rows new_keys, Rows new_values) const {
        for (size_t token = 0; token < slice.count; token++) {
            const size_t position = slice.start + token, block = position / BLOCK_SIZE, slot = position % BLOCK_SIZE;
            const size_t row = slice.first + token, column = kv_head * head_size;
            const Rows block_keys = keys(slice, kv_head, block);
            for (size_t i = 0; i < head_size; i++) block_keys[i][slot] = new_keys[row][column + i];
            std::copy_n(new_values[row] + column, head_size, values(slice, kv_head, block)[slot]);
        }
    }

    // Answers up to MOST_QUERIES of the slice's queries, from number `first` on.
    void attend(const Slice& slice, size_t kv_head, size_t first, Rows all_queries, Rows output) const {
        const size_t count = std::min(MOST_QUERIES, slice.count * group() - first);
        auto position = [&](size_t query) { return slice.start + (first + query) / group(); };
        auto oldest = [&](size_t query) {  // the first position that it may see
            return window && position(query) >= window ? position(query) + 1 - window : 0;
        };
        auto place = [&](Rows rows, size_t query) {
            const size_t token = slice.first + (first + query) / group();
            return rows[token] + (kv_head * group() + (first + query) % group()) * head_size;
        };
        const size_t end = position(count - 1) + 1, first_block = oldest(0) / BLOCK_SIZE;
        const size_t blocks = (end - 1) / BLOCK_SIZE + 1 - first_block, begin = first_block * BLOCK_SIZE;

        thread_local std::vector<float> scratch;
        const size_t width = head_size + value_size + blocks * BLOCK_SIZE;
        scratch.assign(count * width, 0);
        const Rows queries{scratch.data(), width}, results = queries.from(0, head_size);
        const Rows scores = results.from(0, value_size);
        for (size_t query = 0; query < count; query++)
            std::copy_n(place(all_queries, query), head_size, queries[query]);

        for (size_t i = 0; i < blocks; i++) {
            const Rows own = keys(slice, kv_head, first_block + i);
            const Rows next =
                i + 1 < blocks ? keys(slice, kv_head, first_block + i + 1) : values(slice, kv_head, first_block);
            add_products(count, queries, own, head_size, next.at - own.at, scores.from(0, i * BLOCK_SIZE));
        }
        float sums[MOST_QUERIES];
        for (size_t query = 0; query < count; query++)
            sums[query] = exponentiate(scores[query], blocks * BLOCK_SIZE, oldest(query) - begin,
                                       position(query) + 1 - begin, scale);
        for (size_t i = 0; i < blocks; i++) {
            const Rows own = values(slice, kv_head, first_block + i);
            const Rows next = values(slice, kv_head, first_block + std::min(i + 1, blocks - 1));
            const size_t written = std::min(BLOCK_SIZE, end - begin - i * BLOCK_SIZE);  // the rest may hold anything
            add_products(count, scores.from(0, i * BLOCK_SIZE), own, written, next.at - own.at, results);
        }
        for (size_t query = 0; query < count; query++) {
            float* target = place(output, query);
            SIMD for (size_t i = 0; i < head_size; i++) target[i] = results[query][i] / sums[query];
        }
    }

    Rows keys(const Slice& slice, size_t kv_head, size_t block) const {
        return {cache + slice.blocks[block] * block_size + kv_head * (head_size + value_size) * BLOCK_SIZE, BLOCK_SIZE};
    }

    Rows values(const Slice& slice, size_t kv_head, size_t block) const {
        return {keys(slice, kv_head, block)[head_size], value_size};
    }
};

}  // namespace tally
