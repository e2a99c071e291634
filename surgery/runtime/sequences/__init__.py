"""Token rows as the input of one pass: padded batches, prefix trees, their attention, and decoding."""
