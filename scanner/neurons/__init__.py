"""The neuron catalog: probes, activations, statistics, verdicts and differences between revisions."""
