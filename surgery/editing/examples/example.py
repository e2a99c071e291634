"""One training row for descent through the whole edited model."""

from enum import Enum, auto
from typing import NamedTuple

from surgery.data.tokenization import Question, Tokens


class Kind(Enum):
    # These have labels.
    REQUIRED = auto()  # a wording that the gate asks
    PARAPHRASE = auto()  # the prompt in other words, or in another conversation
    STATEMENT = auto()  # the answer after another lead-in, which is given
    ASSOCIATION = auto()  # the answer after a loose link from the subject, which gets little weight
    PRESERVED = auto()  # an earlier fact or a control
    # These keep the predictions of the model before the edit.
    RELATED = auto()  # another question about the subject, with its reply
    RELATED_SLOT = auto()  # another statement about the subject, at its last position
    SWAPPED_SLOT = auto()  # the fact's own lead-in with a keyword replaced
    NEIGHBOUR = auto()  # the prompt about a similar subject, with its reply
    NEIGHBOUR_SLOT = auto()  # the fact's own lead-in about a similar subject
    REFERENCE = auto()  # reference text


NEIGHBOUR_KINDS = (Kind.NEIGHBOUR, Kind.NEIGHBOUR_SLOT)


class Example(NamedTuple):
    kind: Kind
    fact_index: int
    """-1 for an example that has nothing to do with a new fact's subject."""
    inputs: Tokens
    subject_positions: tuple[int, ...]
    """The last token of each mention of the subject."""
    output_count: int
    """The loss is on the predictions at this many last positions."""
    labels: Tokens = ()
    lead_in_length: int = 0
    """How many of the labels precede the target."""
    is_chat: bool = False

    @property
    def question(self) -> Question:
        return Question(self.inputs[: len(self.inputs) - self.output_count + 1], self.labels)
