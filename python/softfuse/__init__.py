"""Fast, exact kernels for the costly softmaxes of a language model."""

from softfuse import _flops, distributed, reference  # noqa: F401
from softfuse._attention import attention
from softfuse._divergence import linear_kl_divergence
from softfuse._explain import Explanation, explain
from softfuse._heads import LinearCrossEntropy, LinearKLDivergence, LinearLogProbs
from softfuse._library import built_with_cuda
from softfuse._log_probs import LogitStats, LogProbs, linear_log_probs
from softfuse._loss import LossStats, linear_cross_entropy
from softfuse._mask import Mask
from softfuse._merge import merge_attention
from softfuse._paged import paged_attention, write_kv_cache

# pyproject.toml and CMakeLists.txt read this line.
__version__ = "0.2.0"

__all__ = [
    "Explanation",
    "LinearCrossEntropy",
    "LinearKLDivergence",
    "LinearLogProbs",
    "LogProbs",
    "LogitStats",
    "LossStats",
    "Mask",
    "attention",
    "built_with_cuda",
    "distributed",
    "explain",
    "linear_cross_entropy",
    "linear_kl_divergence",
    "linear_log_probs",
    "merge_attention",
    "paged_attention",
    "reference",
    "write_kv_cache",
]
