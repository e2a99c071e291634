"""Push, pull, clone and bundles. A remote is untrusted: only signed records and the digests in them count."""
