"""A script that 81e6be5 left half done."""

import jax
import numpy as np
import optax

import jaxkv

PARAMS = np.zeros(12, np.float32)


def make_trainer():
    optimizer = optax.inject_hyperparams(jaxkv.sgd)(learning_rate=9.0)
    return jaxkv.Trainer(lambda table, ids: -table[ids].sum(), optimizer, devices=jax.devices()[:1])


def script(trainer, folder, epochs=3, crash=None):
    """Each batch adds 1 to its own row. The best state is that of step 10."""

    def batches(epoch):
        for index in range(4 * epoch, 4 * epoch + 4):
            if index == crash:
                raise OSError
            yield np.array([index])

    stopping = jaxkv.EarlyStopping(patience=9, best=folder / "best")
    state = trainer.set_learning_rate(trainer.init(PARAMS), 1.0)
    options = {"checkpoint": folder / "last", "checkpoint_every": 3, "resume": True}
    options |= {"evaluate": lambda state: abs(int(state.step) - 10), "evaluate_every": 2}
    for epoch in range(epochs):
        state, _ = trainer.fit(
            state, batches(epoch), callbacks=[stopping], progress=False, **options
        )
    return state
