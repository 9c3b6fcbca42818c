"""Install three Claude Code skills that help to write benchmarks."""

import argparse
import os
from pathlib import Path

from pytest_nasde.errors import ConfigError
from pytest_nasde.host.text import one_line

SKILLS = Path(__file__).parents[1] / "authoring/skills"


def configure(parser: argparse.ArgumentParser) -> None:
    place = parser.add_mutually_exclusive_group()
    place.add_argument(
        "--scope", choices=("user", "project"), help="~/.claude/skills, which is the default, or ./.claude/skills."
    )
    place.add_argument("--target-dir", type=Path, metavar="DIR", help="Another folder of skills, for any agent.")
    parser.add_argument("--force", action="store_true", help="Replace a SKILL.md that differs from ours.")


def run(arguments: argparse.Namespace) -> int:
    home = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    folder = (
        arguments.target_dir or (Path(".claude") if arguments.scope == "project" else home) / "skills"
    ).expanduser()
    differing = []
    for source in sorted(SKILLS.glob("*/SKILL.md")):
        target, content = folder / source.relative_to(SKILLS), source.read_bytes()
        if target.exists() and target.read_bytes() == content:
            print(one_line(f"up to date {target}"))
        elif os.path.lexists(target) and not arguments.force:
            differing.append(f"{target}: differs from this release's and is kept; replace it with --force")
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            # A link is replaced, not written through.
            target.unlink(missing_ok=True)
            target.write_bytes(content)
            print(one_line(f"wrote {target}"))
    if differing:
        raise ConfigError(*differing)
    return 0
