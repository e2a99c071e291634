"""The task: a prompt lists three facts and then repeats a word of one. Point to that fact's subject and relation.

The cue comes last, so a causal trunk can't mark the fact: the head has to compare words. Wild prompts use names and
templates that training never saw, and add filler words, typing errors and lower-casing. All of it is model-written.
"""

import random
from typing import NamedTuple

POINTERS = ("subject's first word", "subject's last word", "relation's first word", "relation's last word")
FACT_COUNT = 3

GIVEN_NAMES = (
    "Ada Boris Clara Dmitri Elena Farid Greta Hugo Ines Jonas Keiko Luis Mara Nils Olga Pedro Rosa Sven Tara Umar "
    "Alice Bruno Carl Diana Emma Felix George Helen Ivan Julia Karl Laura Martin Nina Oscar Paul Ruth Simon Thomas "
    "Victor Anna David Edith Frank Henry Irene James Leo Maria Noah Peter Robert Sarah Walter Alan Betty Colin Dora"
)
FAMILY_NAMES = (
    "Abbott Bauer Costa Dubois Evans Fischer Garcia Haddad Ito Jensen Kumar Larsen Meyer Novak Okafor Petrov Adams "
    "Brown Chen Davis Edwards Foster Gray Harris Jones Kim Lopez Miller Nelson Owens Parker Reed Silva Turner Wang "
    "Young Baker Clark Fox Hall Khan Moore Patel Rossi Smith Taylor Weber Wilson"
)
PLACE_NAMES = "Alder Birchwood Coldwater Dunmore Eastfield Foxglove Granite Highland Ironside Juniper Kingsley Lakeview"
ORGANISATION_TYPES = "Bank College Foundation Institute Museum Orchestra Press Theatre Academy Gallery Library Society"
PERSON_RELATIONS = (
    "birthplace, native language, profession, employer, date of birth, home town, favourite instrument, nationality, "
    "first novel, field of work, eldest child, middle name, spouse, religion, country of residence, doctoral adviser"
)
ORGANISATION_RELATIONS = (
    "founder, headquarters, annual budget, director, year of foundation, parent company, motto, official language, "
    "largest donor, owner, postal address, number of staff"
)

CLEAN_TEMPLATES = ("the {r} of {s}", "{s} has a {r}", "for {s} the {r}", "which {r} {s} has", "{s} and the {r}")
UNSEEN_TEMPLATES = ("what {r} belongs to {s}", "about {s} the {r}")
CUE_TEMPLATES = ("Select {c}", "Now find {c}", "Which has {c}", "Give the one with {c}")
PREFIXES = ("ok so", "hey", "quick question", "sorry but", "um", "one more thing", "my friend asked", "hi there")
FILLERS = ("uh", "like", "um", "actually")


class Prompt(NamedTuple):
    words: list[str]
    pointers: list[int]


def generate_prompts(count: int, *, wild: bool, seed: int) -> list[Prompt]:
    """`count` distinct prompts."""
    rng, prompts = random.Random(seed), {}
    while len(prompts) < count:
        facts = [_generate_fact(rng, wild) for _ in range(FACT_COUNT)]
        cues = [word for subject, relation in facts for word in (*subject, relation[-1])]
        if len(set(cues)) == len(cues):
            prompt = _generate_prompt(rng, facts, wild)
            prompts[" ".join(prompt.words)] = prompt
    return list(prompts.values())


def _generate_fact(rng: random.Random, wild: bool) -> tuple[list[str], list[str]]:
    """The words of a subject, and of a relation."""

    def choose_name(words: str) -> str:
        """Every fourth name is reserved for the wild prompts."""
        return rng.choice([word for index, word in enumerate(words.split()) if (index % 4 == 3) == wild])

    if rng.random() < 0.7:
        names = [choose_name(GIVEN_NAMES), choose_name(GIVEN_NAMES), choose_name(FAMILY_NAMES)]
        subject, relations = names[rng.choice((0, 1, 1, 2)) :], PERSON_RELATIONS
    else:
        subject, relations = [choose_name(PLACE_NAMES), choose_name(ORGANISATION_TYPES)], ORGANISATION_RELATIONS
    return subject, rng.choice(relations.split(", ")).split()


def _generate_prompt(rng: random.Random, facts: list[tuple[list[str], list[str]]], wild: bool) -> Prompt:
    words = rng.choice(PREFIXES).split() if wild and rng.random() < 0.5 else []
    pointers = []
    for subject, relation in facts:
        template = rng.choice(CLEAN_TEMPLATES + UNSEEN_TEMPLATES if wild else CLEAN_TEMPLATES).split()
        if wild and rng.random() < 0.1:
            template.insert(rng.randrange(len(template)), rng.choice(FILLERS))
        bounds = {}
        for part in [*template, ";"]:
            first = len(words)
            words += {"{s}": subject, "{r}": relation}.get(part, [part])
            bounds[part] = [first, len(words) - 1]
        pointers.append(bounds["{s}"] + bounds["{r}"])
    index = rng.randrange(len(facts))
    subject, relation = facts[index]
    words += rng.choice(CUE_TEMPLATES).format(c=rng.choice([*subject, relation[-1]])).split()
    if wild:
        lower = rng.random() < 0.15
        words = [_add_typo(rng, word.lower() if lower else word) for word in words]
    return Prompt(words, pointers[index])


def _add_typo(rng: random.Random, word: str) -> str:
    if len(word) < 4 or rng.random() > 0.04:
        return word
    index = rng.randrange(1, len(word) - 1)
    return word[:index] + word[index + 1] + word[index] + word[index + 2 :]
