"""Users' inputs: tables, facts, templates, tokenisation and digests."""
