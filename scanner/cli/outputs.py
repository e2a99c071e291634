"""The options for output files. A command validates the paths before it loads a model."""

from pathlib import Path

import click

from ledger import UsageError, console, require_outside

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")

plot_option = click.option(
    "--plot", "plot_path", metavar="FILE", type=console.PATH, help="Write a plot to a .png, .svg or .pdf file."
)


def require_output_paths(model_directory: Path, plot_path: Path | None, csv_path: Path | None = None) -> None:
    for path in filter(None, (csv_path, plot_path)):
        if not require_outside(model_directory.resolve(), path).parent.is_dir() or path.is_dir():
            raise UsageError(f"can't write {path}: name a file in a directory that exists")
    if plot_path and plot_path.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}, not {plot_path}")
