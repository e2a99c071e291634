"""The merge methods. `base.MergeMethod` is their interface, and `registry.METHODS` lists them."""
