"""The host's variables in a compose file."""

from tests.sandboxes.test_sidecars import compose_task, composed  # noqa: F401

KEYED = """
services:
  main:
    depends_on: {user: {condition: service_healthy}}
  user:
    image: busybox:latest
    environment: ["KEY=${USER_KEY}", "MODEL=${USER_MODEL:-small}"]
    command: sh -c 'mkdir /www; echo $$KEY $$MODEL >/www/told; exec httpd -f -h /www'
    healthcheck: {test: "wget -qO- 127.0.0.1/told", interval: 200ms, retries: 100}
"""


def test_a_sidecar_gets_a_key_of_the_host_that_is_redacted_and_not_given_to_the_agent(composed):  # noqa: F811
    key = composed.env["USER_KEY"] = "only-for-the-sidecar"
    solve = """
        set -e
        echo "told: $(wget -qO- user/told)"
        [ -z "$USER_KEY$KEY" ] && [ "$(wget -qO- user/told | tr - _)" = "only_for_the_sidecar small" ] && touch done
    """
    compose_task(composed, "keyed", KEYED, solve=solve)
    result = composed.run("oracle")
    assert [trial.outcome for trial in result.trials] == ["passed"], result
    kept = b"".join(path.read_bytes() for path in (composed.root / "jobs").rglob("*") if path.is_file())
    assert b"told: " in kept and key.encode() not in kept
