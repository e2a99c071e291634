"""The exception hierarchy: usage errors, and refusals."""


class LedgerError(Exception):
    """The base of every error that weightledger raises on purpose."""


class UsageError(LedgerError):
    """The call or its input is wrong. Commands exit 2."""


class FormatError(UsageError):
    """A file isn't in a format that this release reads."""


class Refused(LedgerError):
    """A check failed or a gate refused, and nothing was changed. Commands exit 1."""


class IntegrityError(Refused):
    """The history, the store or a working file isn't what the signed records say."""


class MissingBytes(IntegrityError):
    """There is no intact copy of a recorded tensor or file."""


class StaleHead(Refused):
    """The directory changed after this change was planned."""


class ProvenanceError(Refused):
    """A claim about where a tensor's bytes come from doesn't hold."""


class SealError(Refused):
    """Something derived from weights is damaged, or was derived from other weights."""
