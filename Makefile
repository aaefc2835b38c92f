PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
AGENTS := .venv/agents
AGENT_PACKAGES := @anthropic-ai/claude-code @openai/codex ai @ai-sdk/openai @ai-sdk/anthropic @ai-sdk/openai-compatible zod

.PHONY: run demo drill test test-slow test-all axe stress agents fuzz lint format bench bench-gateway gpu

run: .venv/.run ## Start the backend and the gateway; ARGS="--port 9000" adds flags
	@exec $(BIN)/cachewall up --dir local $(ARGS)

demo: .venv/.demo ## Audit the backend bare and behind the gateway, and write demo.html
	@exec $(BIN)/python -m cachewall.cli.demo demo.html

drill: .venv/.dev ## Replay both known KV leaks with the guards out, and then with each one in
	$(BIN)/python -m tests.support.drill

test: .venv/.dev ## The quick tests; ARGS go to pytest
	$(BIN)/pytest -n 4 --dist worksteal -m "not slow" $(ARGS)

test-slow: .venv/.dev ## The tests that load the model, start many processes or need outside programs
	$(BIN)/pytest -n 3 --dist worksteal -m slow $(ARGS)

test-all: lint test test-slow ## Everything that CI runs

axe: .venv/.dev ## Fetch axe-core, with which the slow tests check the console's accessibility
	npm install --prefix .venv/axe --no-audit --no-fund axe-core@4.14.1

stress: .venv/.dev ## 200,000 requests among faults, then abusive clients, and costly inputs at two sizes
	$(BIN)/python -m tests.stress $(ARGS)

agents: .venv/.dev ## Current Claude Code, Codex and Vercel AI SDK through the gateway; ARGS go to pytest
	npm install --prefix $(AGENTS) --engine-strict $(AGENT_PACKAGES:%=%@latest)
	npm list --prefix $(AGENTS)
	AGENTS=$(AGENTS) unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh \
		$(BIN)/pytest tests/agents/*trial.py -v --basetemp $(AGENTS)/runs $(ARGS)

fuzz: .venv/.dev ## A minute for each parser; ARGS go to libFuzzer
	$(BIN)/python -m tests.fuzz all -max_total_time=60 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench-gateway: .venv/.dev ## Against Portkey, LiteLLM and nginx
	$(BIN)/python -m benchmarks.gateway_speed $(ARGS)

bench: .venv/.dev ## The backend against transformers; ARGS="--llama-cpp FOLDER --vllm PYTHON" adds those
	$(BIN)/python -m benchmarks.backend_speed $(ARGS)

gpu: ## The GPU tests and benchmark, with whatever Python has torch; installs nothing
	PYTHONPATH=backend:wire $(PYTHON) -m benchmarks.gpu $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("cachewall needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv --clear .venv || { rm -rf .venv; exit 1; }

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install -c constraints.txt -e '.[backend]'
	@touch $@

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install -c constraints.txt -e '.[audit,backend]'
	@touch $@ .venv/.run

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install -c constraints.txt -e '.[audit,backend,dev]'
	@touch $@ .venv/.run .venv/.demo
