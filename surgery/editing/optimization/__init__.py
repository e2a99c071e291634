"""Solvers and optimisers for the factors of an update."""
