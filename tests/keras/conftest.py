import pytest

from tests.conftest import configured


@pytest.fixture(autouse=True)
def keras_defaults():
    """Keras's layers broadcast their biases, and its settings are global."""
    import keras

    keras.backend.clear_session(free_memory=False)
    with configured(jax_numpy_rank_promotion="allow"):
        yield
    keras.backend.clear_session(free_memory=False)
