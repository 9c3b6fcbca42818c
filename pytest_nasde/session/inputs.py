"""Loads the benchmarks of a run, once for all of its workers."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from pytest_nasde.agents.registry import traits_named
from pytest_nasde.benchmark import folders
from pytest_nasde.benchmark.documents import shown, suggest
from pytest_nasde.benchmark.equipment.gathering import ablations
from pytest_nasde.benchmark.loading import Benchmark, load_benchmark, unknown_scope, variant_names, without_material
from pytest_nasde.benchmark.variant import MemoryVariant, Overrides, load_variant
from pytest_nasde.errors import ConfigError, Findings
from pytest_nasde.host.text import some
from pytest_nasde.sandboxes.registry import sandbox_name
from pytest_nasde.session.options import Options


def only_benchmark_at(path: Path) -> Path:
    """A run in threads takes just one, as threads cannot each have a benchmark's own modules."""
    path = Path(os.path.abspath(path.expanduser()))  # noqa: PTH100 - a task may be linked into a benchmark
    roots = folders.benchmarks_under(path) if path.is_dir() else []
    if len(roots) == 1 and roots[0].is_relative_to(path):
        return roots[0]
    found = f"holds the benchmarks {some(list(map(shown, roots)))}" if len(roots) > 1 else "is not a benchmark's folder"
    remedy = "name the folder that holds tasks/, and choose tasks with run(tasks=...)"
    raise ConfigError(f"{shown(path)}: {found}; {remedy}")


def load_each(
    roots: Sequence[Path],
    options: Options,
    named_outright: Collection[Path] = (),
    is_ignored: Callable[[Path], bool] = lambda task_folder: False,
) -> list[tuple[Benchmark, Findings]]:
    """Each with the variants that the options choose, the baseline first, and with the problems in its files."""
    overrides = Overrides(options.model, options.effort, options.timeout)
    in_memory = [variant for variant in options.variants if isinstance(variant, MemoryVariant)]
    loaded = []
    for root in roots:
        wanted = [*options.named_variants, *(folders.variant_folders(root) if options.all_variants else [])]
        chosen = wanted if options.variants or options.all_variants else None
        own = Findings()
        loaded.append((load_benchmark(root, chosen, overrides, own, options.baseline, is_ignored), own))
    loaded = without_material(loaded, named_outright)
    for benchmark, own in loaded:
        for variant in sorted(in_memory, key=lambda variant: variant.name != options.baseline):
            with own.gathering():
                _add_from_memory(benchmark, variant, overrides, own)
        if options.ablate:
            with own.gathering():
                _add_ablations(benchmark, options.baseline)
    return loaded


def runnable(loaded: Sequence[tuple[Benchmark, Findings]], options: Options, findings: Findings) -> list[Benchmark]:
    """Adds to `findings` all that keeps these from making one run."""
    benchmarks = [benchmark for benchmark, _ in loaded]
    for benchmark, own in loaded:
        findings.problems += own.problems
        findings.warnings += own.warnings
        with findings.gathering():
            sandbox_name(options.sandbox, benchmark.project)

    known = list(dict.fromkeys(name for benchmark in benchmarks for name in variant_names(benchmark.project.root)))
    if benchmarks and (unknown := [name for name in options.named_variants if name not in known]):
        findings.problems += [f"--nasde-variant: no variant {name!r}; {suggest(name, known)}" for name in unknown]
    elif benchmarks and not findings.problems and not any(benchmark.variants for benchmark in benchmarks):
        findings.problems.append(
            f"no variant was chosen; pass --nasde-variant ({', '.join(known)}), or set [defaults] variant in nasde.toml"
        )
    return benchmarks


def _add_from_memory(benchmark: Benchmark, variant: MemoryVariant, overrides: Overrides, findings: Findings) -> None:
    project, base = benchmark.project, None
    known, homes = variant_names(project.root), folders.variant_folders(project.root)
    if variant.name in {*known, *benchmark.variants}:
        raise ConfigError(f"variant {variant.name}: another variant has that name; choose a new one")
    if variant.based_on and variant.based_on not in known:
        raise ConfigError(
            f"variant {variant.name}: based_on: no variant {variant.based_on!r}; {suggest(variant.based_on, known)}"
        )
    if variant.based_on:
        base = load_variant(variant.based_on, homes.get(variant.based_on), project, Overrides(), findings)
    benchmark.variants[variant.name] = built = variant.built(base, project, overrides, findings)
    findings.problems += unknown_scope(built, benchmark.ignored, benchmark.tasks)


def _add_ablations(benchmark: Benchmark, baseline: str | None) -> None:
    whole = [variant for variant in benchmark.variants.values() if variant.name != baseline]
    equipped = (variant for variant in whole if traits_named(variant.config.agent).uses_model)
    added = [own for variant in equipped for own in ablations(variant, benchmark.tasks.values())]
    if whole and not added:
        raise ConfigError(
            f"--nasde-ablate: {whole[0].name} has no instructions, skill, MCP server or plugin to leave out"
        )
    if taken := [own.name for own in added if own.name in benchmark.variants]:
        raise ConfigError(f"--nasde-ablate: needs the name {taken[0]!r}, which a variant has; rename that one")
    benchmark.variants.update((own.name, own) for own in added)
