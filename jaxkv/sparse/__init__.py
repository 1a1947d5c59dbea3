"""Row-sparse arrays, lookups and sparse differentiation."""

from jaxkv.sparse._explain import explain
from jaxkv.sparse._grad import grad, value_and_grad
from jaxkv.sparse._hashing import hash_ids
from jaxkv.sparse._lookup import embedding_bag, lookup
from jaxkv.sparse._row_sparse import RowSparse

__all__ = ["RowSparse", "embedding_bag", "explain", "grad", "hash_ids", "lookup", "value_and_grad"]
