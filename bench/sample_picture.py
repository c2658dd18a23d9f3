"""Writes the sample picture: a house with a red roof, a tree and the sun."""

import sys
from pathlib import Path

from magus.benchmark.samples import draw


def save_many(count: int, folder: Path) -> list[Path]:
    paths = [folder / f"{seed}.jpg" for seed in range(count)]
    for seed, path in enumerate(paths):
        draw(seed).save(path)
    return paths


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    draw().save(path)
