"""The gate, which judges the rounded weights before anything is written."""
