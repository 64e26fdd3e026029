"""Pickles of accelerated models from version 0.1 name this function here."""

from lt_tuner.nn.accelerate import _new_routed

__all__ = ["_new_routed"]
