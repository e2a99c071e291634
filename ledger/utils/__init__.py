"""Byte ranges, durable file operations, text formatting and progress. Nothing here depends on models or records."""
