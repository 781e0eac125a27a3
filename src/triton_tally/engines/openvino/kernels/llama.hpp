// Whole decoder layers of Llama's shape, run without OpenVINO in between. llama.py finds them in a graph.
//
// OpenVINO spends some microseconds on each node of a graph. In a small model that is a quarter of a one-token step.
#pragma once

#include "attention.hpp"
#include "lora.hpp"

namespace tally {

// The structs are as structs.py has them.
struct RmsNorm {
    const float* weights;
    float epsilon;

    void run(Rows x, size_t tokens, Rows y) const {
        const size_t size = x.stride, whole = size - size % LANES;
        for (size_t token = 0; token < tokens; token++) {
            const float* in = x[token];
            Vector squares{};
            for (size_t i = 0; i < whole; i += LANES) squares += load(in + i) * load(in + i);
            float sum = total(squares), *out = y[token];
            for (size_t i = whole; i < size; i++) sum += in[i] * in[i];
            const float scale = 1 / std::sqrt(sum / size + epsilon);
            SIMD for (size_t i = 0; i < size; i++) out[i] = weights[i] * (in[i] * scale);
        }
    }
};

// What every layer of a step is given.
struct Step {
    size_t tokens;
    Rows cosines, sines;  // of the rotary angles, with head_size values for each token
    std::vector<Slice> slices;
    std::vector<Run> runs;  // of the tokens that have an adapter

    Product product(const Linear& linear, Rows x) const { return {linear, runs, x.at, tokens}; }
};

inline Vector silu(Vector x) {
    const Vector decay = exponential(-maximum(x, -x));
    return (x < 0 ? x * decay : x) / (decay + 1);
}

struct LlamaLayer {
    RmsNorm attention_norm, mlp_norm;
    Linear qkv, output, gate, up, down;
    Attention attention;

    // Adds the layer's two results to the residual stream.
    void run(const Step& step, Rows residual, std::vector<float>& scratch) const {
        const size_t tokens = step.tokens;
        const size_t first_key = output.matrix.inputs;
        const size_t first_value = first_key + attention.kv_heads * attention.head_size;
        scratch.resize(tokens * (residual.stride + qkv.matrix.outputs + output.matrix.inputs + gate.matrix.outputs));
        const Rows normed{scratch.data(), residual.stride}, heads{normed[tokens], qkv.matrix.outputs};
        const Rows attended{heads[tokens], output.matrix.inputs}, gated{attended[tokens], gate.matrix.outputs};

        attention_norm.run(residual, tokens, normed);
        step.product(qkv, normed).write(heads.at);
        rotate(step, heads, first_value);
        attention.run(step.slices, heads, heads.from(0, first_key), heads.from(0, first_value), attended);
        step.product(output, attended).write(residual.at, true);

        mlp_norm.run(residual, tokens, normed);
        gate_and_up(step, normed, gated);
        step.product(down, gated).write(residual.at, true);
    }

private:
    // Rotary position embedding, of the heads in the first `columns`. It pairs the two halves of a head.
    void rotate(const Step& step, Rows heads, size_t columns) const {
        const size_t half = attention.head_size / 2;
        for (size_t token = 0; token < step.tokens; token++) {
            const float *cosines = step.cosines[token], *sines = step.sines[token];
            for (float* head = heads[token]; head < heads[token] + columns; head += 2 * half) {
                SIMD for (size_t i = 0; i < half; i++) {
                    const float first = head[i], second = head[half + i];
                    head[i] = first * cosines[i] - second * sines[i];
                    head[half + i] = second * cosines[half + i] + first * sines[half + i];
                }
            }
        }
    }

    // y = silu(gate(x)) * up(x)
    void gate_and_up(const Step& step, Rows x, Rows y) const {
        const Product gate_product = step.product(gate, x), up_product = step.product(up, x);
        gate.matrix.for_each_piece(step.tokens, [&](Matrix::Piece piece) {
            alignas(CACHE_LINE) float gates[MOST_TOKENS * PANEL], ups[MOST_TOKENS * PANEL];
            gate_product.compute(piece, gates);
            up_product.compute(piece, ups);
            for (size_t i = 0; i < piece.tokens * PANEL; i += LANES)
                store(ups + i, silu(load(gates + i)) * load(ups + i));
            for (size_t token = 0; token < piece.tokens; token++)
                std::copy_n(ups + token * PANEL, piece.columns, y[piece.token + token] + piece.column);
        });
    }
};

struct LlamaLayers {
    const LlamaLayer* layers;
    size_t count;
    bool has_adapters;
};

}  // namespace tally
