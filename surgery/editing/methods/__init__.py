"""The edit methods. A new one is a module here and an entry in `surgery.editing.registry`."""
