"""Benchmarks of jaxkv beside its peers. Run them with `make benchmark`."""
