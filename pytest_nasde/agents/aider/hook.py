"""Runs in aider's own Python as `sitecustomize`. aider has no event stream, and no settings for most of this."""

import json
import os
import sys
import traceback
import webbrowser
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def report_events() -> None:
    """Standard output becomes one JSON event a line. What aider prints goes to standard error."""
    events, coder = os.fdopen(os.dup(1), "w"), import_module("aider.coders").Coder
    os.dup2(2, 1)
    send, show_whole, apply_updates = coder.send, coder.show_send_output, coder.apply_updates

    def emit(kind: str, **fields: Any) -> None:
        print(json.dumps({"type": kind, **fields}, default=str), file=events, flush=True)

    def send_and_report(self: Any, *arguments: Any, **options: Any) -> Iterator[Any]:
        failure = ""
        try:
            yield from send(self, *arguments, **options)
        except Exception as error:
            failure = "" if type(error).__name__ == "FinishReasonLength" else repr(error)
            raise
        finally:
            reasoning, _, text = self.partial_response_content.rpartition(f"</{self.reasoning_tag_name}>")
            emit("reply", text=text.strip(), reasoning=reasoning.partition(">")[2].strip(), failure=failure)

    def count_and_show(self: Any, completion: Any) -> Any:
        emit("usage", model=completion.model, usage=completion.usage.model_dump(warnings=False))
        return show_whole(self, completion)

    def apply_and_report(self: Any) -> Any:
        edited = apply_updates(self)
        if edited or self.reflected_message:
            emit("edit", files=sorted(edited), problem=self.reflected_message or "")
        return edited

    coder.send, coder.show_send_output, coder.apply_updates = send_and_report, count_and_show, apply_and_report
    emit("start", version=import_module("aider").__version__)


def keep_out_of_the_workspace(home: Path) -> None:
    """aider sees only files that git knows, and stages those it makes, so it gets a repository of its own."""
    repo_map = import_module("aider.repomap").RepoMap
    repo_map.TAGS_CACHE_DIR = str(home / "tags")
    git, work_tree = import_module("git"), str(Path.cwd())
    git.Repo.init(home / "repository", template="")
    repo = git.Repo(home / "repository", odbt=git.GitDB)
    repo.git = git.Git(work_tree)
    repo.git.update_environment(GIT_DIR=repo.git_dir, GIT_WORK_TREE=work_tree)
    repo.working_dir = repo._working_tree_dir = work_tree
    names = _files(repo.git, "")
    (home / "files").write_bytes(b"\0".join(map(os.fsencode, names)))
    with (home / "files").open("rb") as listing:
        repo.git.update_index("--add", "--info-only", "-z", "--stdin", istream=listing)
    vars(git)["Repo"] = lambda *_, **__: repo


def _files(git: Any, folder: str) -> list[str]:
    """Those that are not ignored. git lists a nested repository as a folder."""
    tree = str(Path.cwd() / folder)
    names = git(C=tree).ls_files("-z", "--others", "--exclude-standard", env={"GIT_WORK_TREE": tree}).split("\0")[:-1]
    return [path for name in names for path in (_files(git, folder + name) if name[-1] == "/" else [folder + name])]


def use_only_given_settings(home: Path, given: list[str]) -> None:
    """A repository's `.env` would override the login, and aider would fetch price tables and open help pages."""
    main, models = import_module("aider.main"), import_module("aider.models")
    get_parser, search_paths = main.get_parser, main.generate_search_path_list

    def allowed(paths: list[str]) -> list[str]:
        return [path for path in paths if Path(path).parent == home.resolve() or Path(path).name in given]

    vars(main).update(
        get_parser=lambda paths, root: get_parser(allowed(paths), root),
        generate_search_path_list=lambda *arguments: allowed(search_paths(*arguments)),
        load_dotenv_files=lambda *_: [],
        load_slow_imports=lambda **_: None,
    )
    vars(models.model_info_manager).update(_update_cache=lambda: None, fetch_openrouter_model_info=lambda _: {})
    models.model_info_manager.openrouter_manager.get_model_info = lambda _: {}
    vars(webbrowser)["open"] = partial(print, "See", file=sys.stderr)


if __name__ == "sitecustomize" and "NASDE_AIDER_SETTINGS" in os.environ and find_spec("aider"):
    try:
        report_events()
        keep_out_of_the_workspace(Path.home())
        use_only_given_settings(Path.home(), json.loads(os.environ.pop("NASDE_AIDER_SETTINGS")))
    except Exception:
        traceback.print_exc()
        os._exit(1)
