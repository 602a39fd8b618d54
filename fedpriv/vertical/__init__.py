"""Logistic regression by two parties who hold different columns, under secure computation.

Only a party's child process imports spu and jax, so this package imports without them.
"""

from fedpriv.vertical.keys import make_keys
from fedpriv.vertical.party import predict, train
from fedpriv.vertical.simulation import simulate

__all__ = ["make_keys", "predict", "simulate", "train"]
