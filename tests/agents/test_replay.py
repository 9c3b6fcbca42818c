import json

from tests.rig.bench import passes_if


def test_stored_trials_are_judged_again_and_unfit_ones_are_refused(bench):
    bench.task()
    work = "head -c 99 /dev/urandom > data; chmod +x data; ln -s data link; rm README.md; echo Made."
    bench.variant("maker", command=work)
    first = bench.run("maker,nop", "--nasde-attempts=2")
    originals, job = first.trials[:2], first.trials[0].folder.parent
    assert [trial.outcome for trial in originals] == ["failed"] * 2, first

    bench.task(test=passes_if("[ -x data ] && [ -L link ] && [ ! -e README.md ]"))
    bench.variant("job", agent="replay", replay=str(job), replay_variant="maker")
    result = bench.run("job", "--nasde-attempts=2")
    assert result.code == 0, result
    for again, original in zip(result.trials, originals, strict=True):
        record = again.record
        assert (again.patch, again.trajectory["steps"]) == (original.patch, original.trajectory["steps"])
        assert (record.replay_of, record.calls) == (f"{job.name}/{original.folder.name}", [])
        assert record.fingerprints.configuration != original.record.fingerprints.configuration
    bench.variant("one", agent="replay", replay=f"../../jobs/{job.name}/{originals[1].folder.name}")
    assert bench.run("one").trial.patch == originals[1].patch

    stored = originals[0].folder / "result.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"marks": {"patch_cut": "data"}}))
    bench.variant("both", agent="replay", replay=str(job))
    bench.variant("typo", agent="replay", replay=str(job), replay_variant="makr")
    refused = bench.run("job,one,both,typo", "--nasde-attempts=2")
    assert (refused.code, refused.trials) == (4, [])
    for said in ("was cut", "has only 1 attempt", "choose one with replay_variant", "no variant 'makr'"):
        assert said in refused.output
