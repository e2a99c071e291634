"""A ledger's revisions as torch models, and the mapping between tensors in memory and on disk."""
