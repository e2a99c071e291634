"""Edits and retractions on one loaded model, with what they can reuse from one call to the next."""

from collections.abc import Sequence
from contextlib import nullcontext

import ledger
from ledger import Record, UsageError
from surgery.data.facts import Control, Fact, find_conflicts
from surgery.data.templates import load_templates
from surgery.data.validation import report_invalid_rows
from surgery.editing import results
from surgery.editing.context import EditContext
from surgery.editing.examples.questions import end_sentence, list_text_questions
from surgery.editing.gate.answers import check_facts
from surgery.editing.gate.damage import DamageMeter
from surgery.editing.history import EditHistory, FactEntry, InstalledFacts
from surgery.editing.planning import Plan, Planner, Request, resolve_settings
from surgery.editing.results import EditResult
from surgery.editing.settings import Gate, Settings
from surgery.editing.statistics.baseline import Baseline
from surgery.editing.statistics.reference_corpus import read_corpus
from surgery.runtime import devices

# The room that a chat prompt must leave in the context for its reply, besides the target.
MIN_REPLY_TOKENS = 8


class Editor:
    def __init__(self, context: EditContext) -> None:
        self.context, self._history = context, EditHistory(context.loaded.repository)
        self._meter: DamageMeter | None = None

    def edit(
        self,
        facts: Sequence[Fact],
        controls: Sequence[Control],
        settings: Settings,
        gate: Gate,
        message: str | None,
        dry_run: bool,
        shadow: bool = False,
        skip_invalid: bool = False,
    ) -> EditResult:
        if not facts:
            raise UsageError("there are no facts to install")
        installed = self.read_facts()
        settings = self._validate_request(controls, settings, len(installed.facts) + len(facts))
        facts = list(dict.fromkeys(self._select_valid_facts(facts, skip_invalid)))
        replaced = installed.find_replaced(facts)
        plan = self._create_plan(installed, facts, replaced, controls, settings, gate)
        with ledger.shadow(self.context.loaded.repository.folder) if shadow else nullcontext() as captured:
            return self._commit(plan, "edit", message, replaced, controls, dry_run)
        return results.record_shadow(self.context.loaded.repository, plan, captured, message)

    def retract(
        self,
        prompts: Sequence[str],
        controls: Sequence[Control],
        settings: Settings,
        gate: Gate,
        message: str | None,
        dry_run: bool,
    ) -> EditResult:
        installed = self.read_facts()
        settings = self._validate_request(controls, settings, len(installed.facts))
        retracted = list(dict.fromkeys(map(installed.find_by_prompt, prompts)))
        if not retracted:
            raise UsageError("say which fact to retract")
        if old := next((entry for entry in retracted if entry.record < installed.anchor.number), None):
            raise UsageError(
                f"{old.fact.prompt!r} was installed before record {installed.anchor.number}, which isn't an "
                "edit, so its update is no longer known: roll back, or give that prompt another target"
            )
        plan = self._create_plan(installed, [], retracted, controls, settings, gate)
        return self._commit(plan, "retract", message, retracted, controls, dry_run)

    def find_anchor(self) -> Record:
        return self._history.find_anchor(self.context.loaded.record)

    def read_facts(self) -> InstalledFacts:
        return self._history.read_facts(self.context.loaded.record)

    def get_meter(self, anchor: Record, settings: Settings) -> DamageMeter:
        """The previous call's, if it has this anchor and reference text. `settings` must be resolved."""
        assert settings.tokens
        corpus_text = settings.corpus and read_corpus(settings.corpus)
        previous = self._meter and self._meter.baseline
        key = previous and (previous.anchor.digest, previous.corpus_text, previous.tokens)
        if not self._meter or key != (anchor.digest, corpus_text, settings.tokens):
            self._meter = DamageMeter(Baseline(self.context, anchor, corpus_text, settings.tokens))
        return self._meter

    def _create_plan(
        self,
        installed: InstalledFacts,
        facts: Sequence[Fact],
        removed: Sequence[FactEntry],
        controls: Sequence[Control],
        settings: Settings,
        gate: Gate,
    ) -> Plan:
        templates, meter = load_templates(settings.templates), self.get_meter(installed.anchor, settings)
        removed_entries, anchor_number = set(removed), installed.anchor.number
        kept = [entry for entry in installed.facts if entry not in removed_entries]
        recent = [entry.fact for entry in kept if entry.record > anchor_number]
        # Facts from before the anchor aren't preserved if something other than an edit has already undone them.
        older = [entry.fact for entry in kept if entry.record < anchor_number]
        with self.context.override_weights(meter.baseline.read_edited_matrices() if older else {}):
            older = [fact for fact, status in zip(older, check_facts(self.context, older), strict=True) if status.holds]
        cancelled = [entry.fact for entry in removed if entry.record > anchor_number]
        request = Request(
            facts, older + recent, cancelled, controls, settings, templates, gate, not facts and not recent
        )
        self.context.group.require_equal("revision, facts and settings", self.context.loaded.record.digest, request)
        with devices.use_deterministic_algorithms(self.context.exact.device):
            return Planner(meter, request).create_plan()

    def _validate_request(self, controls: Sequence[Control], settings: Settings, fact_count: int) -> Settings:
        """Refuse what can't work before any long step, and resolve the settings."""
        for control in controls:
            self.context.encoder.encode_question(control.prompt, control.answer)
        return resolve_settings(self.context, settings, fact_count)

    def _select_valid_facts(self, facts: Sequence[Fact], skip_invalid: bool) -> list[Fact]:
        problems = find_conflicts(enumerate(facts, 1))
        for number, fact in enumerate(facts, 1):
            try:
                self._validate_fact(fact)
            except UsageError as error:
                problems[number] = f"row {number}: {error}"
        report_invalid_rows(problems, len(facts), skip_invalid)
        return [fact for number, fact in enumerate(facts, 1) if number not in problems]

    def _validate_fact(self, fact: Fact) -> None:
        encoder, chat = self.context.encoder, self.context.chat
        if any(len(question.prompt) == 1 for question in list_text_questions(encoder, fact)):
            raise UsageError(f"{fact.prompt!r} is one token, and an edit needs two or more: add words to it")
        for phrase in fact.phrases:
            text = chat.render_phrase(phrase).text + " ." * MIN_REPLY_TOKENS if chat else phrase.text
            encoder.encode_question(text, end_sentence(fact.target))

    def _commit(
        self,
        plan: Plan,
        kind: str,
        message: str | None,
        removed: Sequence[FactEntry],
        controls: Sequence[Control],
        dry_run: bool,
    ) -> EditResult:
        self.context.group.require_equal("verdict", plan.verdict.figures)
        if dry_run or not self.context.group.is_root:
            return EditResult.from_plan(plan)
        assert self._meter
        loaded, facts = self.context.loaded, [entry.fact for entry in removed]
        record = results.commit_plan(
            loaded.repository, plan, kind, message, facts, controls, self._meter.baseline.corpus_digest
        )
        loaded.move_to(record, self.context.to_stored_tensors(plan.matrices))
        return EditResult.from_plan(plan, record)
