"""The training data that the edit methods share, and the probes that are held out for the gate."""
