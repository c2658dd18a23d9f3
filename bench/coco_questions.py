"""Questions whose answers follow from COCO's annotations of instances, as a batch for `magus eval`.

python -m bench.coco_questions ANNOTATIONS.json PHOTO_FOLDER [SEED] > questions.jsonl
"""

import json
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import Any

_LEAST_SHARE = 0.003  # of the photo. What is smaller is neither asked for nor called absent
_MAX_COUNT = 5
_PLURALS = {"person": "people", "knife": "knives", "mouse": "mice"}
_PLURALS |= {name: name for name in ("sheep", "skis", "scissors")}
_PLURALS |= {n: f"{n}es" for n in ("bus", "bench", "couch", "sandwich", "toothbrush", "wine glass")}

Row = dict[str, Any]
Things = dict[str, list[dict[str, Any]]]  # a kind -> its segments in one photo


def questions(annotations: Path, folder: Path, seed: int = 0) -> Iterator[Row]:
    coco = json.loads(annotations.read_text("utf-8"))
    names = {kind["id"]: kind["name"] for kind in coco["categories"]}
    areas = {photo["id"]: photo["width"] * photo["height"] for photo in coco["images"]}
    things: dict[int, Things] = defaultdict(dict)
    for segment in coco["annotations"]:
        is_plain = segment["area"] >= _LEAST_SHARE * areas[segment["image_id"]]
        segment["is_plain"] = is_plain and not segment["iscrowd"]
        things[segment["image_id"]].setdefault(names[segment["category_id"]], []).append(segment)

    for photo in coco["images"]:
        own, rng = things[photo["id"]], random.Random(f"{seed} {photo['id']}")
        # Absent things that go with the present ones elsewhere are the ones that a model imagines.
        akin = [name for other in things.values() if other.keys() & own for name in other]
        absent = [[name for name in pool if name not in own] for pool in (akin, names.values())]
        rows = [*_presence(own, absent, rng), *_count(own, rng), *_position(own, rng)]
        media = str((folder / photo["file_name"]).absolute())
        yield from ({"id": f"{photo['id']}-{i}", "media": media} | r for i, r in enumerate(rows))


def _presence(own: Things, absent: list[list[str]], rng: random.Random) -> Iterator[Row]:
    plain = [name for name, parts in own.items() if any(part["is_plain"] for part in parts)]
    answers = dict.fromkeys(rng.sample(plain, min(2, len(plain))), "yes")
    answers |= {rng.choice(pool): "no" for pool in absent[: len(answers)] if pool}
    for name, answer in answers.items():
        text = f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in the image?"
        yield {"category": "presence", "question": text, "answer": answer}


def _count(own: Things, rng: random.Random) -> Iterator[Row]:
    counts = {name: len(parts) for name, parts in own.items() if all(p["is_plain"] for p in parts)}
    # Most things are alone in their photo, and always saying 1 should not do well.
    least_count = 1 if rng.random() < 0.25 else 2
    if few := [name for name, count in counts.items() if least_count <= count <= _MAX_COUNT]:
        count = counts[name := rng.choice(few)]
        least = rng.randint(max(0, count - 3), count)
        choices = [str(number) for number in rng.sample(range(least, least + 4), 4)]
        text = f"How many {_PLURALS.get(name, name + 's')} are in the image?"
        yield {"category": "count", "question": text, "choices": choices, "answer": str(count)}


def _position(own: Things, rng: random.Random) -> Iterator[Row]:
    only = {name: parts[0] for name, parts in own.items() if len(parts) == 1}
    boxes = {name: part["bbox"] for name, part in only.items() if part["is_plain"]}
    apart = [(a, b) for a, b in permutations(boxes, 2) if boxes[a][0] + boxes[a][2] <= boxes[b][0]]
    if apart:
        left, right = rng.choice(apart)
        one, other, answer = rng.choice([(left, right, "left"), (right, left, "right")])
        text = f"On which side of the {other} is the {one} in the image?"
        choices = rng.sample(["left", "right"], 2)
        yield {"category": "position", "question": text, "choices": choices, "answer": answer}


if __name__ == "__main__":
    annotations, folder, *seed = sys.argv[1:]
    for row in questions(Path(annotations), Path(folder), *map(int, seed)):
        print(json.dumps(row))
