"""Whole runs, as a user starts them."""

import json
import shutil
import time

import tomli_w

from tests.kubernetes.cluster import NODE_ADDRESS, SETTINGS, kubectl, pods, until
from tests.rig.bench import KEY, REPOSITORY, passes_if
from tests.rig.model import Say, ScriptedModel, Shell
from tests.rig.parts import IMAGE, require_agent
from tests.sandboxes.test_keys_stay_outside import assert_no_key_is_inside


def test_the_example_with_four_workers(cluster_bench):
    root = cluster_bench.root
    shutil.rmtree(root)
    shutil.copytree(REPOSITORY / "example_benchmark", root, ignore=shutil.ignore_patterns("jobs"))
    with (root / "nasde.toml").open("a") as file:
        file.write("\n" + tomli_w.dumps({"kubernetes": SETTINGS}))
    result = cluster_bench.run("oracle,nop", "--nasde-sandbox=kubernetes", "-n", "4")
    tasks = [folder.name for folder in root.glob("tasks/*")]
    expected = {f"{task}__oracle__1": "passed" for task in tasks} | {f"{task}__nop__1": "failed" for task in tasks}
    assert len(tasks) >= 4 and result.outcomes == expected, result
    assert {trial.record.sandbox for trial in result.trials} == {"kubernetes"}


def test_claude_code_works_in_a_pod_whose_spec_holds_no_secret(cluster_bench):
    require_agent("claude")
    bench, secret, specs = cluster_bench, "it's a $(secret)\nof the task", []
    no_token = "[ ! -e /var/run/secrets/kubernetes.io ]"
    bench.task(
        agent={"user": "nobody"},
        environment={"env": {"TOKEN": "${TASK_TOKEN}"}, "cpus": 1, "memory_mb": 2048, "storage_mb": 500},
        test=passes_if(f'[ "$(cat done)" = "nobody {len(secret)}" ] && {no_token}'),
    )
    bench.variant(agent="claude", model="claude-sonnet-4-6", folder={"CLAUDE.md": "Always rhyme.\n"})
    with ScriptedModel(NODE_ADDRESS) as model:
        model.script(Shell('echo "$(id -un) ${#TOKEN}" >done'), Say("Finished."))
        model.respond = lambda request: specs.extend(pods())
        bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url, "TASK_TOKEN": secret}
        result = bench.run()
    assert result.trial.passed, result
    assert (result.trial.changed_files, result.record.marks) == (["done"], {})
    assert "Always rhyme." in model.requests[0].text and result.record.tokens.input == model.total("input")
    assert KEY not in json.dumps(specs) and "of the task" not in json.dumps(specs)
    wanted = {"cpu": "1", "memory": "2Gi", "ephemeral-storage": "500Mi"}
    assert specs[0]["spec"]["containers"][0]["resources"] == {"limits": wanted, "requests": wanted}
    assert specs[0]["spec"]["activeDeadlineSeconds"] > 3600


def test_no_key_is_in_a_pod(cluster_bench, model):
    cluster_bench.env["NO_PROXY"] = NODE_ADDRESS
    assert_no_key_is_inside(cluster_bench, model)


def test_only_an_agent_with_a_model_gets_the_proxy_and_it_needs_no_gateway(cluster_bench, model):
    require_agent("claude")
    bench, containers = cluster_bench, set()
    bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    bench.task(solve="sleep 1; touch done")
    bench.variant(agent="claude", model="claude-sonnet-4-6", gateway=False)
    model.script(Shell("touch done"))
    with bench.start("--nasde-variant=arm,oracle") as run:
        while run.poll() is None:
            containers |= {tuple(container["name"] for container in pod["spec"]["containers"]) for pod in pods()}
            time.sleep(0.2)
        assert [trial.outcome for trial in bench.stored()] == ["passed", "passed"], run.stdout.read()
    assert containers == {("main", "proxy"), ("main",)}


def test_an_images_user_and_entrypoint_are_honoured(cluster_bench):
    dockerfile = f"""
        FROM {IMAGE}
        RUN useradd -m -G staff worker && install -d -o worker /app
        WORKDIR /app
        USER worker
        ENTRYPOINT ["sh", "-c", "echo $(id -un) $PWD $WORD >/tmp/started; exec \\"$@\\"", "sh"]
    """
    saw = '[ "$(cat /tmp/started done | xargs)" = "worker /app given /home/worker worker staff" ]'
    cluster_bench.task(
        nasde=None,
        environment={"env": {"WORD": "given"}},
        files={"environment/Dockerfile": dockerfile},
        solve="echo $HOME $(id -Gn) >done",
        test=passes_if(saw),
    )
    result = cluster_bench.run("oracle")
    assert result.trial.passed and result.record.marks == {}, result
    shell = cluster_bench.nasde("shell", "task", "--command", "echo $(id -un) $WORD; exit 3")
    assert shell.code == 3 and "worker given" in shell.output, shell


def test_waiting_for_a_node_is_not_charged_to_the_agent(cluster_bench):
    cluster_bench.configure(node_selector={"pool": "late"}, tolerations=[{"key": "bench", "operator": "Exists"}])
    cluster_bench.task(agent={"timeout_sec": 5})
    kubectl("taint", "node", "node", "bench=yes:NoSchedule")
    try:
        with cluster_bench.start("--nasde-variant=oracle") as run:
            until(pods)
            time.sleep(6)
            assert "nodeName" not in pods()[0]["spec"]
            kubectl("label", "node", "node", "pool=late")
            output = run.communicate(timeout=120)[0]
    finally:
        kubectl("taint", "node", "node", "bench-")
        kubectl("label", "node", "node", "pool-")
    [trial] = cluster_bench.stored()
    assert trial.passed and trial.record.marks == {}, output


def test_preflight_names_what_the_cluster_will_not_do(cluster_bench):
    bench = cluster_bench
    bench.task(environment={"network_mode": "no-network"})
    bench.configure(priority_class="absent")
    result = bench.run("oracle")
    assert result.code == 4 and "no-network" in result.output and "PriorityClass" in result.output, result
    bench.task()
    bench.configure(namespace="default")
    result = bench.run("oracle")
    assert result.code == 4 and "may not create pods" in result.output, result
    bench.configure()
    result = bench.run("oracle", "--nasde-keep-failed")
    assert result.code == 4 and "--nasde-keep-failed: the sandbox kubernetes" in result.output, result
    assert bench.stored() == []
