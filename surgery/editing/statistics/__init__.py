"""What the editors measure once for a model: reference text, second moments and word neighbours."""
