"""Products whose rows come in groups, each with weights of its own."""
