"""The text form of what a shadow would change."""

from ledger import Json, format_table


def format_shadow_changes(shadow: Json) -> list[str]:
    """A line for each tensor or file in `Shadow.to_json()`, with the digest that it would have."""
    rows = [
        (change.get("name") or change["file"], change["after"]["sha256"] if change["after"] else "removed")
        for change in shadow["changes"]
    ]
    return format_table(rows) or ["nothing"]
