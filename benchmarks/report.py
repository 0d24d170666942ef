"""Markdown tables and figures for the docs."""

import argparse
import platform
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax


def environment() -> None:
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "optax", "flax"))
    device = jax.devices()[0].device_kind
    print(f"{device}, Python {platform.python_version()}, {versions}")


def main(
    description: str, *sections: Callable[[], None], argv: list[str] | None = None
) -> None:
    """Runs the sections that the command line names, or all."""
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=", ".join(by_name))
    names = parser.parse_args(argv).sections
    environment()
    for name in names or by_name:
        by_name[name]()


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header)):
        print("|", " | ".join(row), "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)


def figure(rows: int, columns: int, height: float = 3.4, **options: Any) -> Any:
    from matplotlib import pyplot as plt

    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    return plt.subplots(
        rows, columns, figsize=(10, height * rows), layout="constrained", **options
    )


def save(fig: Any, name: str) -> None:
    """Writes a figure beside the docs' own, which it replaces."""
    path = Path(__file__).parent.parent / "docs" / f"{name}.png"
    fig.savefig(path, dpi=110)
    print(f"\nWrote docs/{path.name}")
