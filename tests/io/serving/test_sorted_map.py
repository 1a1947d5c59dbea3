import numpy as np
import pytest

from jaxkv.io.serving._sorted_map import SortedMap


@pytest.mark.parametrize(
    ("dtype", "span"), [(np.int32, 40), (np.int32, 2**27), (np.uint64, 300), (np.uint64, 2**64)]
)
@pytest.mark.parametrize("is_clustered", [False, True])
def test_it_is_a_dict_whatever_the_keys(dtype, span, is_clustered):
    rng = np.random.default_rng(0)
    every = rng.integers(span, size=200, dtype=dtype)
    every[:150] %= 97 if is_clustered else span - 1
    every = np.append(every, np.array([0, span - 1, np.iinfo(dtype).max], dtype))
    own, twin = SortedMap(np.zeros(0, dtype), np.zeros(0, np.int32)), {}
    for turn in range(40):
        keys = np.unique(rng.choice(every[:-1], rng.integers(1 + turn)))
        before, old = own, dict(twin)
        if turn % 3 == 2:
            own = own.without(keys)
            twin = {key: x for key, x in twin.items() if key not in keys.tolist()}
        else:
            own = own.with_entries(keys, values := rng.integers(1000, size=len(keys)))
            twin |= zip(keys.tolist(), values.tolist(), strict=True)

        for found, expected in (own, twin), (before, old):
            assert found.get(every).tolist() == [expected.get(key, -1) for key in every.tolist()]
