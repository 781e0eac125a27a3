"""The structs that describe each node to the C++ kernels. The headers declare the same fields in the same order."""

from ctypes import POINTER, Structure, c_bool, c_float, c_size_t, c_void_p


class Sizes(Structure):
    _fields_ = (("lanes", c_size_t), ("panel", c_size_t))


class Matrix(Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("scales", c_void_p),
        *((name, c_size_t) for name in ("weight_bytes", "inputs", "outputs")),
    )


class Lora(Structure):
    _fields_ = (("a", c_void_p), ("b", c_void_p), ("rank", c_size_t))


class Linear(Structure):
    _fields_ = (("matrix", Matrix), ("loras", POINTER(Lora)), ("largest_rank", c_size_t))


class Attention(Structure):
    _fields_ = (
        ("cache", c_void_p),
        *((name, c_size_t) for name in ("block_size", "heads", "kv_heads", "head_size", "value_size", "window")),
        ("scale", c_float),
    )


class RmsNorm(Structure):
    _fields_ = (("weights", c_void_p), ("epsilon", c_float))


class LlamaLayer(Structure):
    _fields_ = (
        *((name, RmsNorm) for name in ("attention_norm", "mlp_norm")),
        *((name, Linear) for name in ("qkv", "output", "gate", "up", "down")),
        ("attention", Attention),
    )


class LlamaLayers(Structure):
    _fields_ = (("layers", POINTER(LlamaLayer)), ("count", c_size_t), ("has_adapters", c_bool))
