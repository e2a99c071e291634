"""Build or alter a model from parts of others. Steps that only move tensors or layers never import torch."""
