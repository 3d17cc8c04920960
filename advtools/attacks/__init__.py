"""The optimisation loop, and one file an objective."""
