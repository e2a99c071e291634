"""JSON documents, validated against a type."""

__lazy_modules__ = ["msgspec"]

import msgspec


def decode_json[T](data: bytes, expected_type: type[T]) -> T:
    """Parse `data` as `expected_type`. Raises ValueError, which names the field, if it is anything else."""
    try:
        return msgspec.json.decode(data, type=expected_type)
    except RecursionError:
        raise ValueError("the JSON document is nested too deeply") from None
