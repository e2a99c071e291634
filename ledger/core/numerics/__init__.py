"""Arithmetic on stored values: arrays, drift and low-rank updates."""
