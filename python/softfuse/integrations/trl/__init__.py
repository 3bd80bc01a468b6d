"""TRL's trainers, on our attention and our operators on the vocabulary."""

from softfuse.integrations.trl._patch import patch

__all__ = ["patch"]
