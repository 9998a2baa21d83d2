"""Helpers for scripts that fill a table row by row, so that processes can share the work."""

import argparse
from pathlib import Path
from statistics import mean, stdev


def build_row_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the option for the output directory."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, required=True)
    return parser


def parse_rows(
    parser: argparse.ArgumentParser, names: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """Returns the options, and the selected rows among `names`; by default, all."""
    parser.add_argument("rows", nargs="*", help=f"by default all of: {', '.join(names)}")
    options = parser.parse_intermixed_args()
    if unknown := set(options.rows) - set(names):
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    return options, options.rows or names


def format_mean(values: list[float], metric: str) -> str:
    """Returns the mean of one `metric` over seeds, with the standard deviation of several."""
    digits = 4 if "SSIM" in metric or "LPIPS" in metric else 1
    deviation = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{mean(values):.{digits}f}{deviation}"
