"""Attention over a sequence that is spread over the ranks of a process group."""

from softfuse.distributed._context_parallel import context_parallel_attention
from softfuse.distributed._layout import join_sequence, split_sequence

__all__ = ["context_parallel_attention", "join_sequence", "split_sequence"]
