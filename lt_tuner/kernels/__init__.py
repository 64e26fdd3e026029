"""The main loops that operations share, each with its launch builder."""
