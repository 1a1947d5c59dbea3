"""Every optimizer, for tests that run them all through one property."""

import jaxkv


def _row(make, default_rate, **settings):
    def build(learning_rate=default_rate, **options):
        return make(learning_rate, **(settings | options))

    return build


# Each row is called as `(learning_rate=..., **options)`. The default rates suit weights and
# gradients of about 1.
OPTIMIZERS = {
    "adabelief": _row(jaxkv.adabelief, 0.05),
    "adadelta": _row(jaxkv.adadelta, 1.0),
    "adagrad": _row(jaxkv.adagrad, 0.3),
    "adam": _row(jaxkv.adam, 0.05),
    "adamax": _row(jaxkv.adamax, 0.05),
    "adamw": _row(jaxkv.adamw, 0.05),
    "dcasgd": _row(jaxkv.dcasgd, 0.1),
    "ftml": _row(jaxkv.ftml, 0.05),
    "ftrl": _row(jaxkv.ftrl, 0.3),
    "lamb": _row(jaxkv.lamb, 0.02),
    "lars": _row(jaxkv.lars, 1.0),
    "lion": _row(jaxkv.lion, 0.01),
    "nadam": _row(jaxkv.nadam, 0.05),
    "proximal_adagrad": _row(jaxkv.proximal_adagrad, 0.3),
    "rmsprop": _row(jaxkv.rmsprop, 0.01),
    "rowwise_adagrad": _row(jaxkv.rowwise_adagrad, 0.3),
    "rowwise_adam": _row(jaxkv.rowwise_adam, 0.05),
    "sgd": _row(jaxkv.sgd, 0.1),
    "sgd_momentum": _row(jaxkv.sgd, 0.05, momentum=0.9),
    "sgld": _row(jaxkv.sgld, 0.01),
    "signum": _row(jaxkv.signum, 0.01),
}
