"""Checkpoint file formats, and the rules by which a loader selects files in a model directory."""
