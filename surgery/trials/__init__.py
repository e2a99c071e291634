"""Trials: criteria declared first, typed arms, and a verdict that follows from them."""
