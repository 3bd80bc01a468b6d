"""Hugging Face transformers. Importing this registers `attn_implementation="softfuse"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from softfuse.integrations.transformers._attention import NAME, attend
from softfuse.integrations.transformers._masks import describe_mask
from softfuse.integrations.transformers._patch import patch

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, describe_mask)

__all__ = ["patch"]
