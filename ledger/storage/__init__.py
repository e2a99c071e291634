"""The database, the object store and its codecs, seals, and checked access to the history."""
