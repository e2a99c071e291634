"""Records, states, chain rules, provenance, dtypes and low-rank arithmetic. Nothing here opens a file."""
