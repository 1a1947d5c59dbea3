"""The errors of stores and of jobs of several workers."""


class KVStoreError(ValueError):
    """A store was misused. The call that raised this changed nothing."""


class WorkerError(RuntimeError):
    """Another worker or a server has ended, has stalled, or is at a different call."""
