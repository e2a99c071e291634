"""The one write path: the lock, a change and its plan, the writer, and recovery."""
