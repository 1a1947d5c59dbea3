"""Sparse gradients and optimizers for large embedding tables in JAX."""

from jaxkv.sparse import RowSparse, embedding_bag, explain, grad, hash_ids, lookup, value_and_grad

__all__ = ["RowSparse", "embedding_bag", "explain", "grad", "hash_ids", "lookup", "value_and_grad"]
