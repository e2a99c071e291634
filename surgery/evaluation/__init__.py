"""Measurements of a model: predictions, scores, metrics and the divergence of two models."""
