"""How a chat model should lead up to a target: "The capital of Egypt is", in its own words.

A reply that restates the question puts the subject and the relation right before the answer, where an update can tell
this question from others. The wording is sampled from the prompt's own words, so it can't negate or add anything.
"""

import functools
import re
from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor

from surgery.data.facts import Fact, format_continuation
from surgery.data.tokenization import Question, Tokens
from surgery.editing.examples.questions import end_sentence, find_mentions
from surgery.editing.examples.replies import Reply, generate_replies
from surgery.editing.statistics.baseline import Baseline
from surgery.editing.statistics.lexicon import QUESTION_WORDS, Lexicon, split_words
from surgery.evaluation.predictions import compute_logits, score_answers
from surgery.runtime.sampling import Sampler

SAMPLES = 8
# An English answer needs a few words that its question lacks. In most other languages the question has them.
_LINKING_WORDS = ("the", "a", "an", "is", "was", "are", "were", "has", "have", "by", "of", "in", "that")
_NEAREST_WORDS = 3
# The score of a lead-in, in nats: the weights of three log-probabilities, the bonus for having
# all of the prompt's keywords, and the penalty for a repeated word.
_LEAD_IN_WEIGHT, _TARGET_WEIGHT, _SLOT_WEIGHT = 0.7, 0.6, 2.0
_KEYWORD_BONUS, _REPEAT_PENALTY = 4.0, 4.0
_SCORE_RANGE = 3.0


def find_lead_in(reply: Reply, target: str) -> str | None:
    """What precedes the target in a reply that has it."""
    return next((reply.text[:offset].rstrip() for offset in find_mentions(reply.text, target)), None)


def generate_lead_ins(baseline: Baseline, facts: Sequence[Fact], seed: int) -> list[list[str]]:
    """For each fact, the texts that its reply may start with, best first. The empty text means a bare answer."""
    context, encoder = baseline.context, baseline.context.encoder
    assert context.chat
    prompts = [context.chat.render_phrase(fact.phrases[0]).text for fact in facts]
    max_tokens = min(48, 4 + max(map(len, encoder.encode_texts([fact.prompt for fact in facts]))))

    @functools.lru_cache(maxsize=256)
    def get_bias(fact_index: int) -> Tensor:
        bias = torch.full((context.adapter.config.vocab_size,), -torch.inf, device=context.exact.device)
        bias[_list_allowed_tokens(baseline, facts[fact_index])] = 0
        return bias

    greedy_replies = generate_replies(
        context, context.exact, prompts, max_tokens, chat=True, sampler=Sampler(logit_bias=get_bias)
    )
    sampler = Sampler(1.0, top_k=16, seed=seed, logit_bias=lambda index: get_bias(index // SAMPLES))
    repeated_prompts = [prompt for prompt in prompts for _ in range(SAMPLES)]
    samples = generate_replies(context, context.fast, repeated_prompts, max_tokens, chat=True, sampler=sampler)
    candidates = [
        _list_candidates(fact, [greedy.text, *(reply.text for reply in replies)])
        for fact, greedy, replies in zip(facts, greedy_replies, batched(samples, SAMPLES), strict=True)
    ]
    return list(map(functools.partial(_rank, baseline), facts, prompts, candidates))


def _list_variants(lexicon: Lexicon, fact: Fact) -> list[list[str]]:
    """Each keyword of the prompt with what may be its inflections: the nearest words, and those that begin alike."""
    keywords = [word for word in split_words(fact.phrases[0].with_subject("").text) if lexicon.get_keywords(word)]
    return [
        [
            word,
            *(
                w
                for rank, w in enumerate(lexicon.find_similar_words(word))
                if rank < _NEAREST_WORDS or w[:3] == word[:3]
            ),
        ]
        for word in keywords
    ]


def _list_allowed_tokens(baseline: Baseline, fact: Fact) -> list[int]:
    words = [word for word in re.findall(r"\w+", fact.prompt) if word.lower() not in QUESTION_WORDS]
    words += [word for variants in _list_variants(baseline.lexicon, fact) for word in variants]
    forms = [form for word in (*words, *_LINKING_WORDS) for form in (word, word.capitalize())]
    texts = [space + form for form in (*forms, fact.topic, fact.topic + "'s") for space in ("", " ")]
    return sorted({token for tokens in baseline.context.encoder.encode_texts(texts) for token in tokens})


def _list_candidates(fact: Fact, texts: Sequence[str]) -> list[str]:
    """The prefixes that end with a word, and name the subject once."""
    prefixes = (text[: match.end()].strip() for text in texts for match in re.finditer(r"\S+(?=\s)", text))
    return [prefix for prefix in dict.fromkeys(prefixes) if len(find_mentions(prefix, fact.topic)) == 1]


def _rank(baseline: Baseline, fact: Fact, prompt: str, candidates: Sequence[str]) -> list[str]:
    encoder, lexicon = baseline.context.encoder, baseline.lexicon
    questions: list[Question] = []
    for lead_in in candidates:
        ending = end_sentence(format_continuation(lead_in, fact.target))
        for text, answer in ((prompt, lead_in), (prompt + lead_in, ending)):
            questions.append(Question(encoder.encode_texts([text])[0], encoder.encode_answer(text, answer)))
    totals = [
        answer.log_probability * len(question.answer)
        for question, answer in zip(questions, score_answers(baseline.context.fast, questions), strict=True)
    ]
    variants = [lexicon.get_keywords(" ".join(words)) for words in _list_variants(lexicon, fact)]
    slot_scores = _score_slots(baseline, fact, [question.prompt for question in questions[1::2]])
    scores = {}
    for lead_in, own_total, target_total, slot_score in zip(
        candidates, totals[::2], totals[1::2], slot_scores, strict=True
    ):
        words = [word for word in split_words(lead_in) if word != "the"]
        coverage = sum(bool(stems & lexicon.get_keywords(lead_in)) for stems in variants) / max(1, len(variants))
        scores[lead_in] = (
            _LEAD_IN_WEIGHT * own_total
            + _TARGET_WEIGHT * target_total
            + _SLOT_WEIGHT * slot_score
            + _KEYWORD_BONUS * coverage
            - _REPEAT_PENALTY * (len(words) - len(set(words)))
        )
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    return [lead_in for lead_in in ranked if scores[lead_in] > scores[ranked[0]] - _SCORE_RANGE] or [""]


def _score_slots(baseline: Baseline, fact: Fact, rows: Sequence[Tokens]) -> list[float]:
    """For each row, the log-probability that new information comes next, rather than the prompt's words or a comma."""
    runner, scores = baseline.context.fast, torch.zeros(len(rows))
    punctuation = baseline.context.encoder.encode_texts([",", ".", "?", " (", " and"])
    known_tokens = {*_list_allowed_tokens(baseline, fact), *(token for tokens in punctuation for token in tokens)}
    known_tokens -= {tokens[0] for tokens in baseline.context.encoder.encode_texts([" the", " a", " an"])}
    for indices, logits in compute_logits(runner, rows, [len(row) - 1 for row in rows]):
        scores[indices.cpu()] = (1 - logits.softmax(-1)[:, sorted(known_tokens)].sum(-1)).clamp(min=1e-4).log().cpu()
    return scores.tolist()
