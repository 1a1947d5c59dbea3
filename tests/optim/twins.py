"""Every update rule again, in float64 NumPy, straight from its equations.

A rule takes the weights, the gradient, its state `s`, the step `t` from 1 and the rate. It updates
`s` and returns the new weights. `s(name, start)` reads a slot, which holds `start` at first.
"""

import functools

import numpy as np

norm = np.linalg.norm


def sgd(w, g, s, t, lr, momentum=None, nesterov=False):
    if momentum is None:
        return w - lr * g
    m = s["trace"] = g + momentum * s("trace")
    return w - lr * (g + momentum * m if nesterov else m)


def lars(w, g, s, t, lr, trust_coefficient=0.001, eps=0.0, momentum=0.9):
    ratio = trust_coefficient * norm(w) / (norm(g) + eps) if norm(w) and norm(g) else 1
    s["trace"] = momentum * s("trace") - lr * ratio * g
    return w + s["trace"]


def dcasgd(w, g, s, t, lr, momentum=None, compensation=0.04):
    change = -lr * (g + compensation * g * g * (w - s("previous", s.first_weights)))
    if momentum is not None:
        change = s["trace"] = momentum * s("trace") + change
    s["previous"] = w
    return w + change


def sgld(w, g, s, t, lr, noise):
    return w - lr / 2 * g + np.sqrt(lr) * noise[t - 1][s.rows]


def lion(w, g, s, t, lr, b1=0.9, b2=0.99, weight_decay=1e-3):
    direction = np.sign(b1 * s("mu") + (1 - b1) * g)
    s["mu"] = b2 * s("mu") + (1 - b2) * g
    return w - lr * (direction + weight_decay * w)


def signum(w, g, s, t, lr, momentum=0.9, decoupled_weight_decay=0.0):
    s["mu"] = momentum * s("mu") + (1 - momentum) * g
    return (1 - lr * decoupled_weight_decay) * w - lr * np.sign(s["mu"])


def _squares(g, rowwise):
    if not rowwise:
        return g * g
    return np.mean(g * g, axis=tuple(range(1, g.ndim)), keepdims=True)


def _adam_step(g, s, t, b1=0.9, b2=0.999, eps=1e-8, eps_root=0.0, nesterov=False, rowwise=False):
    m = s["mu"] = b1 * s("mu") + (1 - b1) * g
    v = s["nu"] = b2 * s("nu") + (1 - b2) * _squares(g, rowwise)
    estimate = m / (1 - b1**t)
    if nesterov:
        estimate = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
    return estimate / (np.sqrt(v / (1 - b2**t) + eps_root) + eps)


def adam(w, g, s, t, lr, **settings):
    return w - lr * _adam_step(g, s, t, **settings)


def adamw(w, g, s, t, lr, weight_decay=1e-4, **settings):
    return w - lr * (_adam_step(g, s, t, **settings) + weight_decay * w)


def lamb(w, g, s, t, lr, weight_decay=0.0, eps=1e-6, **settings):
    u = _adam_step(g, s, t, eps=eps, **settings) + weight_decay * w
    return w - lr * u * (norm(w) / norm(u) if norm(w) and norm(u) else 1)


def adamax(w, g, s, t, lr, b1=0.9, b2=0.999, eps=1e-8):
    m = s["mu"] = b1 * s("mu") + (1 - b1) * g
    v = s["nu"] = np.maximum(b2 * s("nu"), abs(g) + eps)
    return w - lr / (1 - b1**t) * m / v


def adabelief(w, g, s, t, lr, b1=0.9, b2=0.999, eps=1e-16, eps_root=1e-16, weight_decay=0.0):
    m = s["mu"] = b1 * s("mu") + (1 - b1) * g
    v = s["nu"] = b2 * s("nu") + (1 - b2) * (g - m) ** 2 + eps_root
    return w - lr * (m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps) + weight_decay * w)


def adagrad(w, g, s, t, lr, initial_accumulator_value=0.1, eps=1e-7, rowwise=False):
    h = s["sum_of_squares"] = s("sum_of_squares", initial_accumulator_value) + _squares(g, rowwise)
    return w - lr * g / np.sqrt(h + eps)


def proximal_adagrad(w, g, s, t, lr, l1=0.0, l2=0.0, initial_accumulator_value=0.1):
    h = s["sum_of_squares"] = s("sum_of_squares", initial_accumulator_value) + g * g
    e = lr / np.sqrt(h)
    x = w - e * g
    return np.where(abs(x) <= e * l1, 0, (x - np.sign(x) * e * l1) / (1 + e * l2))


def rmsprop(w, g, s, t, lr, decay=0.9, eps=1e-8, centered=False, momentum=None):
    v = s["nu"] = decay * s("nu") + (1 - decay) * g * g
    if centered:
        s["mu"] = decay * s("mu") + (1 - decay) * g
        v = v - s["mu"] ** 2
    change = -lr * g / np.sqrt(v + eps)
    if momentum is not None:
        change = s["trace"] = momentum * s("trace") + change
    return w + change


def adadelta(w, g, s, t, lr, rho=0.9, eps=1e-6):
    s["e_g"] = rho * s("e_g") + (1 - rho) * g * g
    u = g * np.sqrt(s("e_x") + eps) / np.sqrt(s["e_g"] + eps)
    s["e_x"] = rho * s("e_x") + (1 - rho) * u * u
    return w - lr * u


def ftrl(
    w, g, s, t, lr, l1=0, l2=0, beta=0, initial_accumulator_value=0.1, learning_rate_power=-0.5
):
    p, old = -learning_rate_power, s("sum_of_squares", initial_accumulator_value)
    h = s["sum_of_squares"] = old + g * g
    z = s["linear"] = s("linear") + g - (h**p - old**p) / lr * w
    return np.where(abs(z) <= l1, 0, (np.sign(z) * l1 - z) / ((beta + h**p) / lr + 2 * l2))


def ftml(w, g, s, t, lr, b1=0.6, b2=0.999, eps=1e-8):
    v = s["nu"] = b2 * s("nu") + (1 - b2) * g * g
    d = (1 - b1**t) / lr * (np.sqrt(v / (1 - b2**t)) + eps)
    z = s["linear"] = b1 * s("linear") + (1 - b1) * g - (d - b1 * s("divisor")) * w
    s["divisor"] = d
    return -z / d


RULES = {
    "adabelief": adabelief,
    "adadelta": adadelta,
    "adagrad": adagrad,
    "adam": adam,
    "adamax": adamax,
    "adamw": adamw,
    "dcasgd": dcasgd,
    "ftml": ftml,
    "ftrl": ftrl,
    "lamb": lamb,
    "lars": lars,
    "lion": lion,
    "nadam": functools.partial(adam, nesterov=True),
    "proximal_adagrad": proximal_adagrad,
    "rmsprop": rmsprop,
    "rowwise_adagrad": functools.partial(adagrad, initial_accumulator_value=0.0, rowwise=True),
    "rowwise_adam": functools.partial(adam, rowwise=True),
    "sgd": sgd,
    "sgd_momentum": functools.partial(sgd, momentum=0.9),
    "sgld": sgld,
    "signum": signum,
}
_DECOUPLED = ("adabelief", "adamw", "lamb", "lion")


class _State:
    """The slots of a table, of which a rule sees `rows`."""

    def __init__(self, first_weights):
        self.first_weights = first_weights
        self.slots = {}
        self.rows = None

    def __call__(self, name, start=0.0):
        if name not in self.slots:
            self.slots[name] = np.zeros_like(self.first_weights) + start
        return self[name]

    def __getitem__(self, name):
        return self.slots[name][self.rows]

    def __setitem__(self, name, value):
        self.slots[name][self.rows] = value


def train(
    name,
    weights,
    steps,
    learning_rate,
    *,
    rescale_grad=1.0,
    loss_scale=1.0,
    clip_gradient=np.inf,
    decay_per="row",
    clip_weights=np.inf,
    multi_precision=True,
    sparse_mode="lazy",
    **settings,
):
    """Returns the unrounded weights and the slots after `steps`, each a pair of ids and values.

    A row-wise slot comes back repeated along its row.
    """
    dtype, w = weights.dtype, weights.astype(np.float64)
    decay = 0.0 if name in _DECOUPLED else settings.pop("weight_decay", 0.0)
    bound = dtype.type(clip_weights)
    if dtype == np.float16 and float(bound) > clip_weights:
        bound = np.nextafter(bound, dtype.type(0))
    state = _State(w.copy())
    for t, (ids, values) in enumerate(steps, 1):
        sums, listed = np.zeros_like(w), np.zeros_like(w)
        for row, value in zip(ids, values, strict=True):
            if 0 <= row < len(w):
                sums[row] += value
                listed[row] += 1
        if sparse_mode == "dense":
            listed = np.maximum(listed, 1)
        rows = state.rows = listed.reshape(len(w), -1)[:, 0] > 0
        g = np.clip(sums * rescale_grad / loss_scale, -clip_gradient, clip_gradient)
        g += decay * w * (listed if decay_per == "entry" else 1)
        rate = learning_rate(t - 1) if callable(learning_rate) else learning_rate
        new = RULES[name](w[rows], g[rows], state, t, rate, **settings)
        new = np.clip(new, -float(bound), float(bound))
        w[rows] = new if multi_precision or dtype != np.float16 else new.astype(dtype)
    return w, state.slots
