// Whole decoder layers of Llama's shape, run without OpenVINO in between. llama.py finds them in a graph.
//
// OpenVINO spends some microseconds on each node of a graph. In a small model that is a quarter of a one-token step.
#pragma once

#include "attention.hpp"
#include "matmul.hpp"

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
};

inline Vector silu(Vector x) {
    const Vector decay = exponential(-maximum(x, -x));
    return (x < 0 ? x * decay : x) / (decay + 1);
}

struct LlamaLayer {
    RmsNorm attention_norm, mlp_norm;
    Matrix qkv, output, gate, up, down;
    Attention attention;

    // Adds the layer's two results to the residual stream.
    void run(const Step& step, Rows residual, std::vector<float>& scratch) const {
        const size_t tokens = step.tokens;
        scratch.resize(tokens * (residual.stride + qkv.outputs + output.inputs + gate.outputs));
        const Rows normed{scratch.data(), residual.stride}, heads{normed[tokens], qkv.outputs};
        const Rows attended{heads[tokens], output.inputs}, gated{attended[tokens], gate.outputs};
        const size_t first_key = output.inputs, first_value = first_key + attention.kv_heads * attention.head_size;

        attention_norm.run(residual, tokens, normed);
        qkv.multiply(normed.at, tokens, heads.at);
        rotate(step, heads, first_value);
        attention.run(step.slices, heads, heads.from(0, first_key), heads.from(0, first_value), attended);
        output.multiply(attended.at, tokens, residual.at, true);

        mlp_norm.run(residual, tokens, normed);
        gate_and_up(normed, tokens, gated);
        down.multiply(gated.at, tokens, residual.at, true);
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
    void gate_and_up(Rows x, size_t tokens, Rows y) const {
        gate.for_each_piece(tokens, [&](Matrix::Piece piece) {
            alignas(CACHE_LINE) float gates[MOST_TOKENS * PANEL], ups[MOST_TOKENS * PANEL];
            gate.compute(x.at, piece, gates);
            up.compute(x.at, piece, ups);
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
};

}  // namespace tally
