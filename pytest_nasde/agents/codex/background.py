"""Keeps the commands that still run when Codex's turn ends.

Codex kills them within milliseconds of that, so a Stop hook holds it until we have ended it ourselves. It also has the
kernel signal each command when Codex dies, which the command's own shell undoes as it starts.
"""

import hashlib
import json
from collections.abc import Mapping
from shlex import quote
from typing import Any

from pytest_nasde.agents import background
from pytest_nasde.agents.base import AgentSession
from pytest_nasde.agents.trajectory import MAX_TRAJECTORY_CHARS

HELD_EVENT = "turn.held"

_HOLD_SEC = 60
# Bash reads this before the command. It acts only on a plain `bash -c` that leads a session, as Codex starts one, and
# not on a terminal, which closes with Codex whatever we do. The command finds the image's own BASH_ENV.
_BASH_ENV = """
unset BASH_ENV
if [ -s {folder}/image-bash-env ]; then export BASH_ENV="$(<{folder}/image-bash-env)"; fi
if [[ $- == hBc && $# == 0 && -p /dev/stdout ]] && ! shopt -q login_shell &&
  [[ -r /proc/$$/stat && $(</proc/$$/stat) == *") "?" $PPID $$ $$ "* ]] && setpriv --pdeathsig clear true 2>/dev/null
then
  printf %s "$BASH_EXECUTION_STRING" 2>/dev/null >{folder}/$$
  exec setpriv --pdeathsig clear "$BASH" -c "$BASH_EXECUTION_STRING"
fi
if [ -n "${{BASH_ENV-}}" ] && eval "[ -r \\"$BASH_ENV\\" ]"; then eval ". \\"$BASH_ENV\\""; fi
"""
_HOOK = """
for file in {folder}/[0-9]*; do
  if kill -0 "${{file##*/}}" 2>/dev/null && read -r cli <{pid_file}; then
    printf '\\n{{"type": "{event}", "pid": %s}}\\n' $$ >"/proc/$cli/fd/1" && exec sleep {seconds}
  fi
done
"""


class Keeper:
    def __init__(self, session: AgentSession) -> None:
        self.kept: list[str] = []
        """The commands that were left running, if we ended Codex."""
        self._session = session
        self._folder = f"{session.private}/commands"

    def files(self) -> dict[str, str]:
        folder, pid_file = quote(self._folder), quote(background.pid_file(self._session))
        return {
            f"{self._folder}/bash-env": _BASH_ENV.format(folder=folder),
            f"{self._folder}/hook": _HOOK.format(folder=folder, pid_file=pid_file, event=HELD_EVENT, seconds=_HOLD_SEC),
        }

    def preamble(self) -> str:
        return f'printf %s "${{BASH_ENV-}}" >{quote(self._folder)}/image-bash-env; '

    def config(self, own: Mapping[str, Any], config_file: str) -> dict[str, Any]:
        """What to merge over the variant's `own`. Nothing if that has a Stop hook, which may make the turn go on."""
        hooks = own.get("hooks", {})
        if not isinstance(hooks, dict) or "Stop" in hooks or ":stop:" in str(hooks):
            return {}
        # The exit code 2 would send the model back to work.
        command = f"/bin/sh {quote(self._folder)}/hook || true"
        handler = {"type": "command", "command": command, "timeout": _HOLD_SEC, "async": False}
        # Codex runs a hook only if its configuration holds this digest of it.
        identity = {"event_name": "stop", "hooks": [handler]}
        digest = hashlib.sha256(
            json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
        )
        trust = {f"{config_file}:stop:0:0": {"trusted_hash": f"sha256:{digest.hexdigest()}"}}
        config: dict[str, Any] = {"hooks": {"Stop": [{"hooks": [handler]}], "state": trust}}
        if "BASH_ENV" not in str(own.get("shell_environment_policy")):
            config["shell_environment_policy"] = {"set": {"BASH_ENV": f"{self._folder}/bash-env"}}
        return config

    def take_over(self, hook: int) -> bool:
        """Ends Codex, or lets it go on if there is nothing to keep after all."""
        seen = background.survey(self._session)
        running = [str(pid) for pid in seen.commands()]
        notes = list(self._session.sandbox.download(self._folder, running, limit=MAX_TRAJECTORY_CHARS))
        if background.end_cli(self._session, seen, {int(note.path) for note in notes}):
            self.kept = [note.content.decode(errors="replace") for note in notes]
        elif hook in seen.descendants([seen.cli]):
            background.as_agent(self._session, f"kill {hook}")
        return bool(self.kept)
