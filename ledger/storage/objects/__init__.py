"""The object store: codecs, delta chains, and the files that hold the bytes of every revision."""
