"""Relative revisions: `HEAD~2`, `v1~1`, `HEAD^`."""

import re

HEAD = "HEAD"

_RELATIVE_REVISION = re.compile(r"([^~^]+)((?:~[0-9]{0,18}|\^){1,100})")


def split_relative_revision(text: str) -> tuple[str | None, int] | None:
    """Return the revision that `text` counts back from (None for the head) and the record count, if it is relative."""
    if (match := _RELATIVE_REVISION.fullmatch(text)) is None:
        return None
    offset = sum(int(digits or 1) for digits in re.split("[~^]", match[2])[1:])
    return None if match[1] == HEAD else match[1], offset
