"""Keys, trust, remembered and signed heads, and OpenSSF bundles."""
