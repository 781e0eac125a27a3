// y = x * transpose(W), for float32 activations and a matrix of float32, float16 or grouped int8 weights.
//
// W is packed in panels. A panel holds PANEL outputs, and for each input their weights side by side, so it is read
// from start to end. Every output is summed in one fixed order, and widening a weight to float32 is exact. So a token's
// result is the same to the bit, whichever kernel runs and whatever shares the step.
//
// That order is a chain of fused multiply-adds for each CHAIN inputs, and then the chains one after another. In one
// long chain, every term would be rounded to the precision of a large sum, which can move a logprob by over 0.001.
#pragma once

#include <oneapi/tbb/parallel_for.h>

#include <algorithm>
#include <type_traits>

#include "vector.hpp"

namespace tally {

constexpr int VECTORS = 3, PANEL = VECTORS * LANES;
constexpr int GROUP = 32;            // inputs that share a scale, in int8
constexpr int CHAIN = GROUP;         // inputs that are summed from zero, before they join the total
constexpr int DEPTH = 3 * CHAIN;     // inputs in a block: as much of a panel as stays in the L1 cache, in float32
constexpr int READ_AHEAD = 4096;     // bytes
constexpr size_t MOST_TOKENS = 256;  // that go through a panel together

// Consecutive inputs of one panel. Only int8 weights have scales: PANEL of them for each group.
template <class Weight>
struct Block {
    const Weight* weights;
    const Half* scales;
    size_t depth;

    Block part(size_t start, size_t count) const {
        return {weights + start * PANEL, scales ? scales + start / GROUP * PANEL : nullptr, count};
    }

    // Calls visit(input, its weights in float32) for each input in order.
    template <class Visit>
    [[gnu::always_inline]] void for_each_input(Visit visit) const {
        constexpr bool scaled = std::is_same_v<Weight, int8_t>;
        for (size_t start = 0, span = scaled ? GROUP : depth; start < depth; start += span) {
            Vector scale[VECTORS], row[VECTORS];
            if constexpr (scaled)
                UNROLLED for (int v = 0; v < VECTORS; v++) scale[v] = load(scales + start / GROUP * PANEL + v * LANES);
            for (size_t input = start; input < start + span; input++) {
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    row[v] = load(weights + input * PANEL + v * LANES);
                    if constexpr (scaled) row[v] *= scale[v];
                }
                visit(input, row);
            }
        }
    }
};

// Software prefetching, spread evenly over the arithmetic so that neither waits for the other.
struct Prefetch {
    const char* at;
    size_t step;  // bytes for each input of a tile
};

// Adds a block's share to `sums`, which holds PANEL values for each of `count` tokens. With `first` they start from
// zero. There is a copy of this function for each count, and the call descends to the one that fits.
template <int Count, int Lines, class Weight>
[[gnu::noinline]] void tile(int count, const float* x, size_t stride, Block<Weight> block, float* sums, bool first,
                            Prefetch& prefetch) {
    if constexpr (Count > 1)
        if (count < Count) return tile<Count - 1, Lines>(count, x, stride, block, sums, first, prefetch);
    const char* ahead = prefetch.at;
    const size_t step = prefetch.step;
    for (size_t start = 0; start < block.depth; start += CHAIN, x += CHAIN) {
        Vector sum[Count][VECTORS];
        UNROLLED for (int row = 0; row < Count; row++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sum[row][v] = Vector{};
        const Block<Weight> chain = block.part(start, std::min<size_t>(CHAIN, block.depth - start));
        chain.for_each_input([&](size_t input, const Vector* weights) __attribute__((always_inline)) {
            UNROLLED for (int line = 0; line < Lines; line++) __builtin_prefetch(ahead + line * CACHE_LINE);
            ahead += step;
            UNROLLED for (int row = 0; row < Count; row++)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    sum[row][v] = multiply_add(x[row * stride + input], weights[v], sum[row][v]);
        });
        UNROLLED for (int row = 0; row < Count; row++)
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                float* target = sums + row * PANEL + v * LANES;
                store(target, first && start == 0 ? sum[row][v] : load(target) + sum[row][v]);
            }
    }
    prefetch.at = ahead;
}

// One panel's sums for up to MOST_TOKENS tokens. The kernel is chosen by their number.
template <class Weight>
void multiply_panel(const float* x, size_t tokens, Block<Weight> panel, float* sums) {
    constexpr size_t input_bytes = PANEL * sizeof(Weight);
    constexpr int lines = (input_bytes + CACHE_LINE - 1) / CACHE_LINE;
    if (tokens <= ROWS) {  // memory is the limit: stream the weights through registers, once
        Prefetch prefetch{(const char*)panel.weights + READ_AHEAD, input_bytes};
        return tile<ROWS, lines>(tokens, x, panel.depth, panel, sums, true, prefetch);
    }
    const size_t tiles = (tokens + ROWS - 1) / ROWS;
    for (size_t start = 0; start < panel.depth; start += DEPTH) {
        const Block<Weight> block = panel.part(start, std::min<size_t>(DEPTH, panel.depth - start));
        Prefetch prefetch{(const char*)(block.weights + block.depth * PANEL), (input_bytes + tiles - 1) / tiles};
        auto run_tiles = [&](auto source) {
            for (size_t i = 0; i < tiles; i++) {
                const size_t from = tokens * i / tiles, to = tokens * (i + 1) / tiles;
                tile<ROWS, (lines + 1) / 2>(to - from, x + from * panel.depth + start, panel.depth, source,
                                            sums + from * PANEL, start == 0, prefetch);
            }
        };
        if (std::is_same_v<Weight, float> || tiles <= 2) {
            run_tiles(block);
        } else {  // arithmetic is the limit: widen the block once, and not again in each tile
            alignas(CACHE_LINE) float wide[DEPTH * PANEL];
            block.for_each_input([&](size_t input, const Vector* weights) {
                UNROLLED for (int v = 0; v < VECTORS; v++) store(wide + input * PANEL + v * LANES, weights[v]);
            });
            run_tiles(Block<float>{wide, nullptr, block.depth});
        }
    }
}

// As structs.py has it.
struct Matrix {
    const void* weights;
    const Half* scales;
    size_t weight_bytes;
    size_t inputs, outputs;  // the last panel is filled up with zeros

    // The part of y that one thread computes at a time.
    struct Piece {
        size_t token, tokens, column, columns;
    };

    // Calls visit(piece) for all of y, on every thread.
    template <class Visit>
    void for_each_piece(size_t tokens, Visit visit) const {
        tbb::parallel_for(size_t(0), outputs, size_t(PANEL), [&](size_t column) {
            const size_t columns = std::min<size_t>(PANEL, outputs - column);
            for (size_t token = 0; token < tokens; token += MOST_TOKENS)
                visit(Piece{token, std::min(MOST_TOKENS, tokens - token), column, columns});
        });
    }

    // A piece of y, as PANEL values for each of its tokens.
    void compute(const float* x, Piece piece, float* sums) const {
        auto run = [&](auto* typed) {
            const Block<std::decay_t<decltype(*typed)>> all{typed, scales, 0};
            const auto panel = all.part(piece.column / PANEL * inputs, inputs);
            multiply_panel(x + piece.token * inputs, piece.tokens, panel, sums);
        };
        switch (weight_bytes) {
            case 1: return run((const int8_t*)weights);
            case 2: return run((const Half*)weights);
            default: return run((const float*)weights);
        }
    }

    // Has fill(piece, sums) compute each piece, and writes it to y or with `add` adds it.
    template <class Fill>
    void write(size_t tokens, float* y, bool add, Fill fill) const {
        for_each_piece(tokens, [&](Piece piece) {
            alignas(CACHE_LINE) float sums[MOST_TOKENS * PANEL];
            fill(piece, sums);
            for (size_t token = 0; token < piece.tokens; token++) {
                float *target = y + (piece.token + token) * outputs + piece.column, *own = sums + token * PANEL;
                if (add)
                    SIMD for (size_t i = 0; i < piece.columns; i++) target[i] += own[i];
                else
                    SIMD for (size_t i = 0; i < piece.columns; i++) target[i] = own[i];
            }
        });
    }

    void multiply(const float* x, size_t tokens, float* y) const {
        write(tokens, y, false, [&](Piece piece, float* sums) { compute(x, piece, sums); });
    }
};

}  // namespace tally
