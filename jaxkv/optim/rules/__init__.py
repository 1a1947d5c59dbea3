"""The update rules, and the optimizers made of them."""

from ._adagrad import adagrad, adagrad_rule, proximal_adagrad, proximal_adagrad_rule
from ._adam import adam, adam_rule, adamw, corrected_moment, lazy_adam, nadam, rowwise_adam
from ._adam_relatives import adabelief, adamax, adamax_rule, lamb, lamb_rule
from ._leader import ftml, ftml_rule, ftrl, ftrl_rule
from ._rmsprop import adadelta, adadelta_rule, rmsprop, rmsprop_rule
from ._rowwise_adagrad import rowwise_adagrad
from ._sgd import (
    dcasgd,
    dcasgd_rule,
    lars,
    lars_rule,
    momentum_slots,
    sgd,
    sgd_rule,
    sgld,
    sgld_rule,
    trust_ratio,
)
from ._sign import lion, sign_rule, signum
