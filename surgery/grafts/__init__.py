"""Grafts: gated extra capacity on a frozen host, which changes no logit until it is trained."""
