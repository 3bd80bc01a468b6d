"""Fast, exact kernels for the costly softmaxes of a language model."""

from softfuse import reference
from softfuse._attention import attention
from softfuse._explain import Explanation, explain
from softfuse._library import built_with_cuda
from softfuse._merge import merge_attention

__all__ = [
    "Explanation",
    "attention",
    "built_with_cuda",
    "explain",
    "merge_attention",
    "reference",
]
