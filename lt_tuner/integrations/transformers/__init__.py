"""`lt_tuner.generate`: a captured decode step inside transformers' own `generate`."""
