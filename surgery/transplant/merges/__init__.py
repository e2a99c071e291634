"""Compile a mergekit config to a transplant plan."""
