"""Plan an edit: fit an update, round it, repair what it misses, and judge it. Nothing is written here."""

import pkgutil
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched

from torch import Tensor

from ledger import LOW_RANK_DTYPES, Array, LowRank, Record, UsageError
from surgery.data.facts import Control, Fact
from surgery.data.templates import Templates
from surgery.data.tokenization import Question
from surgery.editing import registry
from surgery.editing.context import EditContext
from surgery.editing.examples.builder import ExampleBuilder
from surgery.editing.examples.probes import ProbeGenerator, remove_held_out
from surgery.editing.examples.questions import end_sentence, list_text_questions
from surgery.editing.gate.answers import FactStatus, check_whole_words
from surgery.editing.gate.damage import DamageMeter
from surgery.editing.gate.evaluator import GateEvaluator
from surgery.editing.gate.verdict import Verdict
from surgery.editing.layer_mapping import LayerMapping
from surgery.editing.layer_probes import count_active_blocks, select_read_layers
from surgery.editing.methods.base import MANY_FACTS, EditMethod, EditTask
from surgery.editing.methods.cancellation import cancel_facts
from surgery.editing.methods.closed_form import compute_radius
from surgery.editing.optimization.refinement import refine_values
from surgery.editing.retraction import Retraction
from surgery.editing.settings import Gate, Settings
from surgery.editing.update import PendingUpdate
from surgery.errors import Unsupported

# Facts that the rounded weights miss or lose are refined, then fitted again on top of those weights, then refined.
REPAIR_ROUNDS = 3
# An update that loops or spoils too many other answers is scaled down and repaired, up to this many times.
BACKOFF_ROUNDS, BACKOFF_SCALE = 2, 0.7
# Beyond this many earlier facts, an edit preserves one random sample of them, and the gate judges another.
MAX_EARLIER_FACTS = 2048
# The default number of reference tokens for each neuron of a layer, its factor for MANY_FACTS, and its maximum.
TOKENS_PER_NEURON, MANY_FACTS_TOKEN_FACTOR, MAX_DEFAULT_TOKENS = 16 / 3, 4, 32_768


@dataclass(frozen=True)
class Plan:
    """An edit that is fitted, rounded and judged."""

    base: Record
    anchor: Record
    settings: Settings
    facts: tuple[Fact, ...]
    verdict: Verdict
    updates: Mapping[str, LowRank]
    """By stored name."""
    restored: Mapping[str, Array]
    """Tensors that go back to the anchor's values."""
    matrices: Mapping[int, Tensor]
    """The rounded down-projections that were judged, by layer."""


@dataclass(frozen=True)
class Request:
    facts: Sequence[Fact]
    earlier: Sequence[Fact]
    """Installed facts to preserve."""
    removed: Sequence[Fact]
    """Facts installed since the anchor that are replaced or, if there are no new facts, retracted."""
    controls: Sequence[Control]
    settings: Settings
    templates: Templates
    gate: Gate
    restores_anchor: bool = False


def resolve_settings(context: EditContext, settings: Settings, fact_count: int = 1) -> Settings:
    """`settings` with the defaults for this model and for the `fact_count` that it will hold. Checks each layer."""
    depth, candidates = len(context.adapter.layers), context.ffn_layers
    if not candidates:
        raise Unsupported(
            f"{context.adapter.architecture} has no feed-forward network, which an edit needs to write to"
        )
    method = settings.method or (registry.DEFAULT_CHAT_METHOD if context.chat else registry.DEFAULT_TEXT_METHOD)
    editor, middle = create_method(method), candidates[len(candidates) // 2]
    down, active_blocks = context.get_down(middle), count_active_blocks(context, middle)
    if editor.writes_at_subject_only and not settings.layers:
        candidates = select_read_layers(context)
    candidates = [layer for layer in candidates if layer < depth - 1] or candidates
    indices = editor.select_layers(len(candidates) + 1, down.width // len(down.blocks) * active_blocks)
    layers = settings.layers or tuple(candidates[index] for index in indices)
    for name in (name for layer in layers for name in context.get_down(layer).stored_names):
        if (dtype := context.loaded.tensors[name].dtype) not in LOW_RANK_DTYPES:
            raise Unsupported(f"{name} is stored as {dtype}: the editors need {', '.join(LOW_RANK_DTYPES)}")
    if layers[-1] == depth - 1:
        raise UsageError(f"layer {depth - 1} is the last: no later token could read what is written there")
    # A token gives a key to several experts.
    default_tokens = round(TOKENS_PER_NEURON * down.width / active_blocks)
    default_tokens *= MANY_FACTS_TOKEN_FACTOR if fact_count >= MANY_FACTS else 1
    tokens = settings.tokens or max(1024, min(MAX_DEFAULT_TOKENS, default_tokens))
    return replace(settings, method=method, layers=layers, tokens=tokens)


def create_method(name: str) -> EditMethod:
    method: EditMethod = pkgutil.resolve_name(registry.METHODS[name])()
    return method


class Planner:
    """Plans one request, whose settings are resolved."""

    def __init__(self, meter: DamageMeter, request: Request) -> None:
        self._baseline, self._context, self._request = meter.baseline, meter.context, request
        self._update = PendingUpdate(meter.context)
        infer_subject = self._baseline.lexicon.infer_subject
        self._with_subject = {
            fact: infer_subject(fact) for fact in (*request.facts, *request.earlier, *request.removed)
        }
        self._templates = remove_held_out(request.templates)
        probes = ProbeGenerator(
            self._baseline, self._with_subject.values(), request.templates, request.settings.templates
        )
        self._examples = ExampleBuilder(self._baseline, probes, self._templates, request.settings.seed)
        rng = random.Random(len(request.earlier))
        self._preserved, self._judged = self._sample_earlier(rng), self._sample_earlier(rng)
        self._evaluator = GateEvaluator(meter, probes, request.gate, request.facts, self._judged, request.controls)
        self._looping: set[Fact] = set()
        self._retraction = Retraction(self._baseline, () if request.facts else request.removed, request.earlier)

    def create_plan(self) -> Plan:
        request, context, update = self._request, self._context, self._update
        if request.restores_anchor:
            matrices = self._baseline.read_edited_matrices()
            anchor = self._baseline.anchor
            restored = {
                name: array for layer in matrices for name, array in context.read_tensors(layer, anchor).items()
            }
            return self._finish(self._evaluator.evaluate(matrices), restored, matrices)

        if request.removed and (task := self._create_task([], 0)).earlier_updates:
            update.add_factors(cancel_facts(task, [self._with_subject[fact] for fact in request.removed]))
        first_column = update.rank
        self._fit(request.facts, 0)
        verdict = self._evaluator.evaluate(update.matrices, self._repair())
        for _ in range(BACKOFF_ROUNDS):
            failed = {criterion.metric for criterion in verdict.failed}
            if not failed or failed - {"related", "neighbours", "loops"}:
                break
            update.scale_values(BACKOFF_SCALE, first_column)
            verdict = self._evaluator.evaluate(update.matrices, self._repair())
        return self._finish(verdict, {}, update.matrices)

    def _finish(self, verdict: Verdict, restored: Mapping[str, Array], matrices: Mapping[int, Tensor]) -> Plan:
        request = self._request
        if not request.facts:
            with self._context.override_weights(matrices):
                verdict = verdict.with_retained(self._retraction.find_retained())
        record, anchor, updates = self._context.loaded.record, self._baseline.anchor, self._update.quantised
        return Plan(record, anchor, request.settings, tuple(request.facts), verdict, updates, restored, matrices)

    def _sample_earlier(self, rng: random.Random) -> list[Fact]:
        """At most MAX_EARLIER_FACTS, and all that share a subject with a new or a removed fact."""
        earlier = self._request.earlier
        topics = {self._with_subject[fact].topic for fact in (*self._request.facts, *self._request.removed)}
        sampled = set(rng.sample(earlier, min(len(earlier), MAX_EARLIER_FACTS)))
        return [fact for fact in earlier if fact in sampled or self._with_subject[fact].topic in topics]

    def _create_task(self, facts: Sequence[Fact], attempt: int, unfitted: Sequence[Fact] = ()) -> EditTask:
        request, context, excluded = self._request, self._context, {*facts, *unfitted}
        installed = [*self._preserved, *(request.facts if facts else ())]
        updated = dict(self._update.matrices)

        def compute_earlier_update(layer: int) -> Tensor:
            matrix = updated[layer] if layer in updated else context.get_matrix(layer)
            return matrix.float() - self._baseline.read_matrix(layer)

        return EditTask(
            baseline=self._baseline,
            examples=self._examples,
            templates=self._templates,
            settings=request.settings,
            layers=request.settings.layers or (),
            facts=[self._with_subject[fact] for fact in facts],
            preserved=[self._with_subject[fact] for fact in installed if fact not in excluded],
            controls={control: list(forms.values()) for control, forms in self._evaluator.controls.items()},
            earlier_updates=LayerMapping(self._baseline.read_edited_matrices() | updated, compute_earlier_update),
            fact_count=len(request.facts) + len(request.earlier),
            attempt=attempt,
        )

    def _fit(self, facts: Sequence[Fact], attempt: int) -> None:
        method = create_method(registry.REPAIR_METHOD if attempt else str(self._request.settings.method))
        fitted_count = 0
        for part in batched(facts, method.max_facts or max(1, len(facts))):
            fitted_count += len(part)
            with self._context.override_weights(dict(self._update.matrices)):
                factors = method.fit_update(self._create_task(part, attempt, facts[fitted_count:]))
            self._update.add_factors(factors)

    def _repair(self) -> dict[Fact, FactStatus]:
        """Work on whatever fails, and return the statuses that the final weights have."""
        for repair_round in range(REPAIR_ROUNDS + 1):
            with self._context.override_weights(self._update.matrices):
                statuses = self._evaluator.check_all_facts()
                pending = [fact for fact, status in statuses.items() if not status.is_sound]
                has_other_failures = self._evaluator.find_broken_controls() or self._retraction.find_retained()
                if repair_round == REPAIR_ROUNDS or not (pending or has_other_failures):
                    break
            self._looping.update(self._with_subject[fact] for fact in pending if statuses[fact].loops)
            # A larger value would only make a plain-text answer repeat more.
            missed = [fact for fact in pending if self._context.chat or not statuses[fact].holds]
            if missed and (repair_round == 1 or not self._update.factors):
                self._fit(missed, repair_round + 1)
            elif self._update.factors:
                self._refine(pending)
        return statuses

    def _refine(self, pending: Sequence[Fact]) -> None:
        """Adjust the values until the pending facts, all others on their subjects, and the controls hold."""
        context, task = self._context, self._create_task(pending, 0)
        topics = {fact.topic for fact in task.facts}
        facts = [*task.facts, *(fact for fact in task.preserved if fact.topic in topics)]
        expected = [example.question for example in self._examples.build_required(facts)]
        expected += [question for forms in task.controls.values() for question in forms]
        expected += self._retraction.anchor_answers
        with context.override_weights(self._update.matrices):
            expected += self._list_endings(facts)
        transforms = self._baseline.get_value_transforms(list(self._update.factors))
        radius = compute_radius(task)
        self._update.set_factors(refine_values(context.fast, self._update.factors, transforms, expected, radius))

    def _list_endings(self, facts: Sequence[Fact]) -> list[Question]:
        """A full stop after each plain-text answer that has looped, or whose last word would otherwise go on."""
        encoder = self._context.encoder
        questions = [question for fact in facts for question in list_text_questions(encoder, fact)]
        phrases = [(fact, phrase) for fact in facts for phrase in fact.phrases]
        return [
            encoder.encode_question(phrase.text, end_sentence(fact.target))
            for (fact, phrase), (_, is_whole) in zip(phrases, check_whole_words(self._context, questions), strict=True)
            if not is_whole or (fact in self._looping and not self._context.chat)
        ]
