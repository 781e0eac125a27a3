from .._version import NEW
from ..executor.result import CompletionOutput
from ..sampling_params import GuidedDecodingParams
from .llm_args import KvCacheConfig

__all__ = ["CompletionOutput", "GuidedDecodingParams", "KvCacheConfig"]

if not NEW:
    from .llm_args import BuildConfig, QuantAlgo, QuantConfig

    __all__ += ["BuildConfig", "QuantAlgo", "QuantConfig"]
