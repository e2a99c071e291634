"""The parity gate: a fast path is timed only after it has been shown to give the slow path's logits."""
