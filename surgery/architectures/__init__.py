"""Everything that depends on a model's family.

`families`, `config`, `tensor_names` and `neuron_layouts` work on a checkpoint's JSON and tensor names, without torch.
The other modules work on the model that transformers builds, through an `ArchitectureAdapter`.
"""
