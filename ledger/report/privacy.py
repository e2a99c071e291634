"""Removes local paths, and the user and host names in them, from text that is written for others."""

import re

_TOKEN = re.compile(r"""[^\s"'`(),;=\[\]]+""")
_LOCAL_PATH = re.compile(
    r"""
      (/[^/]+/ | ~[\w.-]*/ | \.\.?[/\\] | \\\\ | file:/ | [\w.@-]+:[/\\](?!/) | [\w.-]+@[\w.-]+:) .*
    # TensorBoard and the Trainer put the host name in the names of their logs.
    | .* (events\.out\.tfevents\. | runs/[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_) .*
    """,
    re.VERBOSE,
)


def redact_paths(text: str) -> str:
    """Replace each word of `text` that is a local path with `[path]`. Hub ids, URLs and tracked files' names stay."""
    if "/" not in text and "\\" not in text and "@" not in text and "tfevents" not in text:
        return text
    return _TOKEN.sub(lambda token: "[path]" if _LOCAL_PATH.fullmatch(token[0]) else token[0], text)
