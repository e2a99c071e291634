"""The Python API, which opens a session for each call and delegates to `ledger.operations`."""
