"""The steps of a recipe. `base.Step` is their interface, and `registry.STEPS` lists them."""
