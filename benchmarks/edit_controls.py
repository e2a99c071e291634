"""Install facts, check them and a set of controls after a fresh stock load, and roll everything back.

    python -m benchmarks.edit_controls MODEL FACTS --work DIR --controls FILE --first 16 [--method rome --separately]

The editor is never shown the controls.
"""

from pathlib import Path

import surgery
from benchmarks.edit_setup import (
    check_stock_answers,
    create_parser,
    hash_files,
    open_warm_model,
    print_figures,
    read_cases,
    time_edit,
)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--controls", type=Path, required=True)
    parser.add_argument("--separately", action="store_true", help="one edit for each fact")
    parser.add_argument("--corpus", help="neutral text, which spares a large model writing its own")
    parser.add_argument("--tokens", type=int, default=surgery.Settings.tokens)
    args = parser.parse_args()
    text = {"corpus": args.corpus, "tokens": args.tokens}
    facts, controls = [case.fact for case in read_cases(args)], surgery.read_controls(args.controls)
    tracked_model, statistics_seconds = open_warm_model(args, **text)
    before = hash_files(args.work)
    edits = [
        time_edit(tracked_model, each, method=args.method, **text) for each in (facts if args.separately else [facts])
    ]
    pairs = [(fact.prompt, fact.target) for fact in facts] + [(each.prompt, each.answer) for each in controls]
    answers = check_stock_answers(args.work, pairs)
    tracked_model.rollback(0)
    print_figures(
        statistics_seconds=statistics_seconds,
        seconds=round(sum(seconds for _, seconds in edits), 1),
        refused=[result.verdict.list_reasons() for result, _ in edits if not result.record],
        installed=sum(answers[: len(facts)]),
        controls=sum(answers[len(facts) :]),
        failing=[prompt for (prompt, _), ok in zip(pairs, answers, strict=True) if not ok],
        drift=edits[-1][0].verdict.figures["drift"],
        restored=hash_files(args.work) == before,
    )


if __name__ == "__main__":
    main()
