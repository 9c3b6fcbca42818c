"""The generated benchmarks."""

import random

from tests.rig.bench import write
from tests.rig.parts import IMAGE

SOLVE = "#!/bin/bash\necho solved >> /app/answer\n"
TEST = "#!/bin/bash\nif grep -q solved /app/answer; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"
LOCAL = {"nasde": {"local": {}}}


def task(root, name, settings=None, solve=SOLVE, dockerfile=True):
    files = {
        "task.toml": {"version": "1.0", **(settings or {})},
        "instruction.md": "Append to the answer.\n",
        "solution/solve.sh": solve,
        "tests/test.sh": TEST,
        "environment/Dockerfile": f"FROM {IMAGE}\nWORKDIR /app\n" if dockerfile else None,
    }
    return write(root / "tasks" / name, files)


def small(root, count):
    """Harbor runs these unchanged."""
    for number in range(count):
        task(root, f"task-{number}")
    return root


def with_workspace(root, files):
    """Each file has 10 kB that do not compress."""
    rng = random.Random(0)
    write(root / "app", {"answer": "start\n"})
    for first in range(0, files, 100):
        write(root / f"app/{first // 5000}/{first}", {f"{number}.dat": rng.randbytes(10_000) for number in range(100)})
    settings = {"nasde": {"source": {"path": "../../app"}, "docker": {"base_image": IMAGE}, "local": {}}}
    task(root, "task", settings, dockerfile=False)
    return root


def uneven(root, lengths):
    for number, seconds in enumerate(lengths):
        task(root, f"task-{number:02}", LOCAL, solve=f"{SOLVE}sleep {seconds}\n", dockerfile=False)
    return root


def wide(root, tasks, variants):
    for number in range(variants):
        write(root / f"variants/variant-{number}", {"variant.toml": {"agent": "command", "command": "true"}})
    return small(root, tasks)
