"""The KV cache: what each row has seen, which slot holds which token, and the storage."""

from .window import WindowCache

__all__ = ["WindowCache"]
