PYTHON ?= python3
HARBOR_PYTHON ?= python3.12
BIN := .venv/bin

.PHONY: bench demo test test-all test-kubernetes test-real-model lint agents soak simulate test-podman

demo: .venv/.installed
	$(BIN)/pytest example_benchmark --nasde-variant=oracle --nasde-baseline=nop --nasde-attempts=2 \
		--nasde-html=report.html --junitxml=junit.xml --quiet --tb=no -rN
	@echo
	@echo "That compared the reference solutions with doing nothing, which is meant to fail. Open report.html."
	@echo "To try a real agent, set ANTHROPIC_API_KEY and run:"
	@echo "  $(BIN)/pytest --nasde-variant=current --nasde-baseline=vanilla --nasde-attempts=2 -n 4 --nasde-html=report.html"

test: agents
	$(BIN)/pytest tests -n 3 -m "not slow"

# CI has no time for all of them.
test-all: agents
	$(BIN)/pytest tests -n 3

# Needs root on Debian, and micromamba.
test-kubernetes: agents
	.ci/with-cluster $(BIN)/pytest tests/kubernetes

# Needs micromamba. The first run downloads about 1 GB.
test-real-model: agents
	$(BIN)/pip install --quiet gguf huggingface-hub
	$(BIN)/python -m tests.real_model.fetch
	$(BIN)/pytest tests/real_model

# Takes minutes and needs Docker, so CI leaves it out.
soak: .venv/.installed-dev
	$(BIN)/python -m tests.soak

# Needs root on Debian.
test-podman: agents
	.ci/with-podman $(BIN)/pytest tests/sandboxes/test_contract.py tests/agents/test_claude.py -k 'TestDocker or instructions_reach'

# Needs Docker with compose, and Python 3.12 for Harbor.
bench: .venv/.installed-dev .venv/harbor
	$(BIN)/python -m tests.speed --harbor .venv/harbor/bin/harbor

.venv/harbor:
	$(HARBOR_PYTHON) -m venv $@
	$@/bin/pip install --quiet 'harbor==0.26.*' || { rm -r $@; exit 1; }

simulate: .venv/.installed-dev
	$(BIN)/python -m tests.comparison.simulation

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests run the real agent CLIs, and never download anything themselves.
agents: .venv/.installed-dev
	$(BIN)/python -m tests.rig.fetch_agents

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
