"""Arithmetic with frozen weights: kernels, float32 views, and the activations saved for a gradient."""
