"""Compares two revisions, directories or Hub models."""
