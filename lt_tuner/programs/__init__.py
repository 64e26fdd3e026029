"""Tunes what a running program misses: `lt_tuner.autotune` and `lt-tuner run`."""
