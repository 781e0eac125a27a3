// The kernels as OpenVINO operations, which run on OpenVINO's own threads.
//
// The weights and the KV cache are no inputs of these nodes. Python owns them, and a node has the address of a struct
// that says where they are. OpenVINO would otherwise widen the weights to float32, and copy them for each graph.
#include <openvino/core/op_extension.hpp>
#include <openvino/op/op.hpp>

#include "llama.hpp"

namespace tally {

// An operation that `Struct` describes. Its result has the shape of its first input, unless it says otherwise.
template <class Self, class Struct>
class Operation : public ov::op::Op {
public:
    bool visit_attributes(ov::AttributeVisitor& visitor) override {
        visitor.on_attribute("address", address);
        return true;
    }

    void validate_and_infer_types() override { set_output_type(0, ov::element::f32, get_input_partial_shape(0)); }

    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        auto clone = std::make_shared<Self>();
        clone->address = address;
        clone->set_arguments(inputs);
        clone->validate_and_infer_types();
        return clone;
    }

    bool has_evaluate() const override { return true; }

protected:
    const Struct& described() const { return *(const Struct*)address; }

private:
    int64_t address = 0;
};

Rows rows_of(const ov::Tensor& tensor, size_t stride) { return {(float*)tensor.data(), stride}; }

// From the four tables of paging.py, which are a node's last inputs.
std::vector<Slice> read_slices(const ov::TensorVector& inputs) {
    auto table = [&](int number) { return (const int32_t*)inputs.end()[number - 4].data(); };
    const int32_t *starts = table(0), *firsts = table(1), *blocks = table(2), *first_blocks = table(3);
    std::vector<Slice> slices(inputs.end()[-4].get_size());
    for (size_t i = 0; i < slices.size(); i++)
        slices[i] = {size_t(firsts[i]), size_t(firsts[i + 1] - firsts[i]), size_t(starts[i]), blocks + first_blocks[i]};
    return slices;
}

// Input: [..., inputs]. Result: [..., outputs].
class MatrixOperation : public Operation<MatrixOperation, Matrix> {
public:
    OPENVINO_OP("TallyMatrix", "tally");

    void validate_and_infer_types() override {
        ov::PartialShape shape = get_input_partial_shape(0);
        shape[shape.size() - 1] = described().outputs;
        set_output_type(0, ov::element::f32, shape);
    }

    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override {
        const size_t tokens = inputs[0].get_size() / described().inputs;
        described().multiply((const float*)inputs[0].data(), tokens, (float*)outputs[0].data());
        return true;
    }
};

// Inputs: queries, keys, values and the tables.
class AttentionOperation : public Operation<AttentionOperation, Attention> {
public:
    OPENVINO_OP("TallyAttention", "tally");

    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override {
        const Attention& attention = described();
        const size_t wide = attention.heads * attention.head_size, narrow = attention.kv_heads * attention.head_size;
        attention.run(read_slices(inputs), rows_of(inputs[0], wide), rows_of(inputs[1], narrow),
                      rows_of(inputs[2], narrow), rows_of(outputs[0], wide));
        return true;
    }
};

// Inputs: the residual stream, the rotary cosines and sines, the tokens' adapter numbers if there are any adapters,
// and the tables.
class LlamaLayersOperation : public Operation<LlamaLayersOperation, LlamaLayers> {
public:
    OPENVINO_OP("TallyLlamaLayers", "tally");

    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override {
        const auto [layers, count, has_adapters] = described();
        const size_t size = layers[0].qkv.matrix.inputs, head_size = layers[0].attention.head_size;
        const size_t tokens = inputs[0].get_size() / size;
        const Step step{tokens, rows_of(inputs[1], head_size), rows_of(inputs[2], head_size), read_slices(inputs),
                        has_adapters ? find_runs((const int32_t*)inputs[3].data(), tokens) : std::vector<Run>{}};
        const Rows residual = rows_of(outputs[0], size);
        std::copy_n((const float*)inputs[0].data(), inputs[0].get_size(), residual.at);
        std::vector<float> scratch;
        for (size_t i = 0; i < count; i++) layers[i].run(step, residual, scratch);
        return true;
    }
};

}  // namespace tally

// As structs.py has it.
extern "C" __attribute__((visibility("default"))) const struct Sizes {
    size_t lanes, panel;
} tally_sizes{tally::LANES, tally::PANEL};

OPENVINO_CREATE_EXTENSIONS(std::vector<ov::Extension::Ptr>({
    std::make_shared<ov::OpExtension<tally::MatrixOperation>>(),
    std::make_shared<ov::OpExtension<tally::AttentionOperation>>(),
    std::make_shared<ov::OpExtension<tally::LlamaLayersOperation>>(),
}));
