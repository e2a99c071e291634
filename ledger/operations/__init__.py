"""The operations on a tracked directory, as functions of a session."""
