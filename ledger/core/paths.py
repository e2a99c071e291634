"""The relative paths that a state may hold."""

import re

LEDGER_DIRECTORY = ".ledger"
MODEL_SIGNATURE = "model.sig"
UNTRACKED_AT_TOP = (LEDGER_DIRECTORY, ".cache", MODEL_SIGNATURE)
UNTRACKED_ANYWHERE = (".git", ".DS_Store")
GIT_FILES = (".gitattributes", ".gitignore", ".gitmodules")


def is_git_file(path: str) -> bool:
    """Git, the Hub and the store's guard rewrite these files, so they are never tracked anew or compared."""
    return path.rpartition("/")[2] in GIT_FILES


def is_trackable(path: str) -> bool:
    """Whether `path` is a plain relative path that stays in the directory and out of its untracked parts."""
    parts = path.split("/")
    return (
        parts[0].lower() not in UNTRACKED_AT_TOP
        and not any(part in ("", ".", "..", *UNTRACKED_ANYWHERE) or part.lower() == ".git" for part in parts)
        and not re.search("[\0\ud800-\udfff]", path)
    )
