"""Push and pull beside MXNet's, in one process and between several."""
