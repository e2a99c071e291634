"""Score a revision on a facts file, by greedy decoding."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ledger import Displayable, format_table
from surgery.data.facts import Case
from surgery.data.tokenization import TextEncoder
from surgery.evaluation import predictions
from surgery.evaluation.predictions import AnswerScore
from surgery.runtime.runner import ModelRunner


@dataclass(frozen=True)
class Scores(Displayable):
    """The result of `TrackedModel.evaluate`, in percent. A score is None if the file has no prompts for it."""

    facts: int
    efficacy: float | None
    """Greedy decoding of the prompt gives exactly the target."""
    paraphrase: float | None
    """The same on the paraphrases."""
    locality: float | None
    """The likeliest next token after a neighbouring prompt is the base revision's."""
    score: float | None
    """The harmonic mean of those three."""
    spill: float | None
    """The target also answers the next fact's prompt, asked about this subject. Lower is better."""
    paper_efficacy: float | None
    """The papers' looser measure: the target is likelier than the old answer, even if not the likeliest."""
    paper_paraphrase: float | None
    paper_neighbourhood: float | None
    """A neighbour's true answer is likelier than the target."""

    def __str__(self) -> str:
        note = "the papers' looser measure: which of two answers is likelier"
        measured = [(name, value) for name, value in vars(self).items() if value is not None]
        return "\n".join(format_table((name, value, note * name.startswith("paper")) for name, value in measured))


def predict_neighbour_tokens(runner: ModelRunner, encoder: TextEncoder, cases: Sequence[Case]) -> list[int]:
    # A neighbour has no answer to check its length against.
    prompts = [encoder.encode_question(neighbour.prompt, "a").prompt for case in cases for neighbour in case.neighbours]
    return predictions.predict_next_tokens(runner, prompts)


def compute_scores(
    runner: ModelRunner, encoder: TextEncoder, cases: Sequence[Case], base_tokens: Sequence[int]
) -> Scores:
    def score_pairs(pairs: Iterable[tuple[str, str]]) -> list[AnswerScore]:
        return predictions.score_answers(runner, [encoder.encode_question(prompt, answer) for prompt, answer in pairs])

    def measure_accuracy(pairs: Iterable[tuple[str, str]]) -> float | None:
        return _compute_percentage(answer.is_greedy for answer in score_pairs(pairs))

    def measure_preference(triples: Iterable[tuple[str, str | None, str | None]]) -> float | None:
        scores = score_pairs(
            (prompt, answer)
            for prompt, preferred, other in triples
            if preferred and other
            for answer in (preferred, other)
        )
        return _compute_percentage(
            a.log_probability > b.log_probability for a, b in zip(scores[::2], scores[1::2], strict=True)
        )

    facts = [case.fact for case in cases]
    with_subjects = [fact for fact in facts if fact.subject]
    fact_pairs = pairwise(with_subjects + with_subjects[:1]) if len(with_subjects) > 1 else ()
    efficacy = measure_accuracy((fact.prompt, fact.target) for fact in facts)
    paraphrase = measure_accuracy((prompt, case.fact.target) for case in cases for prompt in case.paraphrases)
    locality = _compute_percentage(
        a == b for a, b in zip(predict_neighbour_tokens(runner, encoder, cases), base_tokens, strict=True)
    )
    components = [share for share in (efficacy, paraphrase, locality) if share is not None]
    return Scores(
        facts=len(facts),
        efficacy=efficacy,
        paraphrase=paraphrase,
        locality=locality,
        score=round(statistics.harmonic_mean(components), 1) if len(components) == 3 else None,
        spill=measure_accuracy(
            (other.phrases[0].with_subject(fact.topic).text, fact.target) for fact, other in fact_pairs
        ),
        paper_efficacy=measure_preference((c.fact.prompt, c.fact.target, c.old_answer) for c in cases),
        paper_paraphrase=measure_preference(
            (prompt, c.fact.target, c.old_answer) for c in cases for prompt in c.paraphrases
        ),
        paper_neighbourhood=measure_preference(
            (n.prompt, n.answer, c.fact.target) for c in cases for n in c.neighbours
        ),
    )


def _compute_percentage(flags: Iterable[bool]) -> float | None:
    values = list(flags)
    return round(100 * statistics.fmean(values), 1) if values else None
