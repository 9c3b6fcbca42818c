PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint agents soak

demo: .venv/.installed
	$(BIN)/pytest example_benchmark --nasde-variant=oracle --junitxml=junit.xml
	@echo
	@echo "Those were the reference solutions. To try a real agent, set ANTHROPIC_API_KEY and run:"
	@echo "  $(BIN)/pytest --nasde-variant=vanilla,current -n 4 --junitxml=junit.xml"

test: agents
	$(BIN)/pytest tests -n 3

# Takes minutes and needs Docker, so CI leaves it out.
soak: .venv/.installed-dev
	$(BIN)/python -m tests.soak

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
