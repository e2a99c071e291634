"""Forward passes: batching, partial passes, prefix trees, kernels, devices and process groups."""
