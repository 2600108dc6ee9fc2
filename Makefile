# ARGS goes to the command: make demo ARGS=--json, make test ARGS="tests/keys -x".
BIN := .venv/bin

.PHONY: help setup demo test test-slow setup-vllm test-vllm lint format

help:
	@echo "make setup   create .venv from pinned versions, and get Redis if there is none"
	@echo "make demo    reuse a prefix across two local Ray nodes"
	@echo "make test    run the tests"
	@echo "make test-slow   run those that kill processes, install packages or submit jobs"
	@echo "make test-vllm   run the connector under real vLLM, in an environment of its own"
	@echo "make lint    check style, types and import rules"
	@echo "make format  apply the style"

# Set-up talks on stderr, so that the output of `make demo ARGS=--json` is only JSON.
setup:
	@scripts/setup-venv.sh >&2
	@scripts/setup-redis.sh >&2

demo: setup
	@$(BIN)/kvcluster demo $(ARGS)

test: setup
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

test-slow: setup
	$(BIN)/python -m pytest -m slow $(ARGS)

setup-vllm: setup
	@scripts/setup-vllm.sh >&2

test-vllm: setup-vllm
	PATH="$$PATH:$(CURDIR)/$(BIN)" scripts/offline.sh .venv-vllm/bin/python -m pytest --timeout=900 $(or $(ARGS),tests/vllm_engine)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p build/lint && ln -sfn ../../actors build/lint/kvcluster_actors
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
