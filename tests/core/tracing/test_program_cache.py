"""The cache of compiled programs keeps within the process's limits."""

import jax

from jaxkv.core.tracing import _program_cache


def test_fewer_programs_are_kept_when_memory_mappings_run_short(monkeypatch):
    cache, made = _program_cache.ProgramCache(), []

    def use(sizes):
        for size in sizes:
            cache.get("step", (size,), lambda size=size: made.append(size) or size + 1, None)

    use([*range(20), 0])
    assert made == list(range(20))
    monkeypatch.setattr(_program_cache, "_share_of_mappings", lambda: 0.6)
    use([20, 19, 0, 1])
    assert made[20:] == [20, 1]

    monkeypatch.setattr(_program_cache, "_share_of_mappings", lambda: 0.8)
    monkeypatch.setattr(jax, "clear_caches", lambda: made.append("JAX's own"))
    use([30])
    assert made[22:] == [30, "JAX's own"]
