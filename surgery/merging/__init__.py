"""Merge methods, mergekit's config format and PEFT adapters. `surgery.transplant.merges` compiles them to a plan."""
