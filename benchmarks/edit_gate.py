"""The gate's error rates: how often it refuses an ordinary single edit, and whether it refuses planted bad ones.

    python -m benchmarks.edit_gate MODEL FACTS --work DIR --first 200 --sink-layer 2

The sink layer is the one that writes the first position's massive activations.
"""

from benchmarks.edit_setup import create_parser, open_warm_model, print_figures, read_cases
from tests.surgery.editing import bad_edits


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--sink-layer", type=int, required=True)
    args = parser.parse_args()
    facts, (tracked_model, _) = [case.fact for case in read_cases(args)], open_warm_model(args)

    meter, depth = bad_edits.get_meter(tracked_model), len(tracked_model.adapter.layers)
    layers, words = (depth // 4, depth // 2, depth - 2), ("France", "Paris", "John")
    kinds = {
        "attractor": [bad_edits.plant_attractor(meter, word, layer) for word in words for layer in layers],
        "first_position_key": [bad_edits.plant_first_position_key(meter, word, args.sink_layer) for word in words],
        "blown_up": [bad_edits.plant_huge_weight(meter, layer) for layer in layers],
        "not_a_number": [bad_edits.plant_nan(meter, layer) for layer in layers],
    }
    for kind, edits in kinds.items():
        failed = [
            [criterion.metric for criterion in bad_edits.judge_matrices(meter, matrices).failed] for matrices in edits
        ]
        print_figures(kind=kind, planted=len(edits), refused=sum(map(bool, failed)), by=failed)

    verdicts = [tracked_model.edit(fact, method=args.method, dry_run=True).verdict for fact in facts]
    if verdicts:
        select_worst = {
            criterion.metric: min if criterion.comparison == ">=" else max for criterion in verdicts[0].criteria
        }
        worst = {name: select(verdict.figures[name] for verdict in verdicts) for name, select in select_worst.items()}
        refused = [verdict.list_reasons() for verdict in verdicts if not verdict.passed]
        print_figures(ordinary=len(facts), refused=refused, worst=worst)


if __name__ == "__main__":
    main()
