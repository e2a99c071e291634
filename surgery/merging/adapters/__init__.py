"""PEFT adapters: folding one into a checkpoint's stored tensors, and writing a change as one.

`config` and `reading` parse an adapter. `layout` and `model_layout` map its module paths to stored tensors. `planning`
turns both into the `updates` that `folding` records. `extraction` is the inverse.
"""
