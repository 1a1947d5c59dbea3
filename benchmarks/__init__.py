"""Benchmarks of jaxkv beside its peers. `python -m benchmarks --help` lists them.

The folders go by subject, and the modules beside this one serve them all. Peers' interpreters
import these packages too, so no `__init__.py` imports anything.
"""
