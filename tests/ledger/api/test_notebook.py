import ledger
from tests.ledger.helpers import increment_tensors, run_command


def render_result(result):
    """IPython's rule: the first class in the order of resolution with a `_repr_pretty_` or a `__repr__` of its own."""
    owner = next(cls for cls in type(result).__mro__ if {"_repr_pretty_", "__repr__"} & vars(cls).keys())
    if "_repr_pretty_" not in vars(owner):
        return repr(result)
    texts = []
    result._repr_pretty_(type("Printer", (), {"text": staticmethod(texts.append)}), False)
    return "".join(texts)


def test_results_show_as_their_commands_print_them(edited):
    results = {
        "log": edited.log(),
        "show": edited.head,
        "diff": edited.diff(),
        "blame a": edited.blame("a"),
        "verify": edited.verify(),
        "gc": edited.gc(),
    }
    for call, result in results.items():
        command, *rest = call.split()
        assert render_result(result) + "\n" == run_command(command, edited.folder, *rest).out


def test_other_results_show_in_a_line_or_two(edited):
    with ledger.shadow(edited.folder) as shadow:
        increment_tensors(edited, "a")
    state = edited.state()
    results = [
        shadow,
        state,
        *state.files.values(),
        edited.diff()[0],
        edited.blame("a")[0],
        ledger.Donor(edited.folder),
    ]
    for text in map(render_result, results):
        assert " at 0x" not in text and len(text) < 160
    assert render_result(shadow).startswith("Would change:\na  ")
