"""Export a revision into its base model's GGUF file."""
