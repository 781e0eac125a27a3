// A matrix product with LoRA adapters. A token's result has B * (A * x) of its own adapter added, and costs nothing for
// the other adapters. As in matmul.hpp, every sum runs in one fixed order, whatever else is in the step.
#pragma once

#include <vector>

#include "matmul.hpp"

namespace tally {

// Neighbouring tokens with the same adapter. A run never crosses a multiple of LONGEST_RUN, and so lies in one piece.
struct Run {
    size_t token, tokens, adapter;
};

constexpr size_t LONGEST_RUN = 4;
static_assert(LONGEST_RUN <= ROWS && MOST_TOKENS % LONGEST_RUN == 0);

// From each token's adapter number. The base model's tokens have the number 0, and are in no run.
inline std::vector<Run> find_runs(const int32_t* numbers, size_t tokens) {
    std::vector<Run> runs;
    for (size_t token = 0; token < tokens; token++) {
        if (numbers[token] == 0) continue;
        if (token % LONGEST_RUN && numbers[token] == numbers[token - 1])
            runs.back().tokens++;
        else
            runs.push_back({token, 1, size_t(numbers[token])});
    }
    return runs;
}

// The next two structs are as structs.py has them.
struct Lora {
    const float *a, *b;  // A is packed in panels of one vector, because a rank is often smaller than PANEL
    size_t rank;         // 0 if the adapter leaves this matrix alone
};

struct Linear {
    Matrix matrix;
    const Lora* loras;  // by adapter number
    size_t largest_rank;
};

// A Linear's product with the tokens of one step. Making it computes A * x.
class Product {
public:
    Product(const Linear& linear, const std::vector<Run>& runs, const float* x, size_t tokens)
        : matrix(linear.matrix), loras(linear.loras), runs(runs), x(x), tokens(tokens) {
        const size_t vectors = (linear.largest_rank + LANES - 1) / LANES;
        if (runs.empty() || vectors == 0) return;
        stride = vectors * LANES;
        reduced.resize(tokens * stride);
        tbb::parallel_for(size_t(0), runs.size() * vectors,
                          [&](size_t task) { reduce(runs[task / vectors], task % vectors * LANES); });
    }

    // As Matrix::compute.
    void compute(Matrix::Piece piece, float* sums) const {
        matrix.compute(x, piece, sums);
        constexpr size_t input_bytes = PANEL * sizeof(float);
        for (const Run& run : runs) {
            const Lora& lora = loras[run.adapter];
            if (lora.rank == 0 || run.token < piece.token || run.token >= piece.token + piece.tokens) continue;
            const Block<float> panel{lora.b + piece.column * lora.rank, nullptr, lora.rank};
            Prefetch prefetch{(const char*)(panel.weights + lora.rank * PANEL), input_bytes};
            tile<LONGEST_RUN, (input_bytes + CACHE_LINE - 1) / CACHE_LINE>(
                run.tokens, &reduced[run.token * stride], stride, panel, sums + (run.token - piece.token) * PANEL,
                false, prefetch);
        }
    }

    // Writes the product to y, or with `add` adds it.
    void write(float* y, bool add = false) const {
        matrix.write(tokens, y, add, [&](Matrix::Piece piece, float* sums) { compute(piece, sums); });
    }

private:
    const Matrix& matrix;
    const Lora* loras;
    const std::vector<Run>& runs;
    const float* x;
    size_t tokens;
    std::vector<float> reduced;  // A * x, with `stride` values for each token
    size_t stride = 0;

    // One vector of A * x for each token of a run. A short run repeats its last token, which takes no longer, because
    // each sum has to wait for its previous term.
    void reduce(Run run, size_t column) {
        const Lora& lora = loras[run.adapter];
        if (column >= lora.rank) return;
        const float *weights = lora.a + column * matrix.inputs, *rows[LONGEST_RUN];
        UNROLLED for (size_t row = 0; row < LONGEST_RUN; row++)
            rows[row] = x + (run.token + std::min(row, run.tokens - 1)) * matrix.inputs;
        Vector sums[LONGEST_RUN]{};
        for (size_t input = 0; input < matrix.inputs; input++, weights += LANES) {
            __builtin_prefetch((const char*)weights + READ_AHEAD);
            UNROLLED for (size_t row = 0; row < LONGEST_RUN; row++)
                sums[row] = multiply_add(rows[row][input], load(weights), sums[row]);
        }
        UNROLLED for (size_t row = 0; row < LONGEST_RUN; row++)
            if (row < run.tokens) store(&reduced[(run.token + row) * stride + column], sums[row]);
    }
};

}  // namespace tally
