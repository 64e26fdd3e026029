"""The quantised layers, and the functions that change a model's layers in place."""
