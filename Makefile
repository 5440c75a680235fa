# nginx, HAProxy and the like install into sbin.
export PATH := $(PATH):/usr/sbin

.PHONY: demo test e2e lint bench bench-peers bench-replicas bench-webhook goodput generate build-tools

demo: build-tools
	cargo run --locked -- demo

# Most tests wait on other processes, so more run at once than there are cores.
test: build-tools
	@scripts/need curl redis-server
	cargo test --locked --workspace -- --test-threads 6

e2e: build-tools
	@scripts/need python3=python3-venv redis-cli=redis-tools
	@scripts/rig python llama model valkey kubernetes
	cargo test --locked --workspace --test it -- --ignored --test-threads 1
	.rigs/python/bin/pytest e2e

lint: build-tools
	@scripts/need shellcheck python3=python3-venv
	@scripts/rig python
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	shellcheck .ci/run scripts/*
	.rigs/python/bin/ruff check e2e
	.rigs/python/bin/ruff format --check e2e
	.rigs/python/bin/mypy --config-file e2e/pyproject.toml e2e/fetch_model.py

bench: build-tools
	@scripts/need nginx=nginx-light python3=python3-venv
	@scripts/rig vllm-router
	cargo bench --locked --bench bench -- cpu memory decisions

bench-peers: build-tools
	@scripts/need haproxy python3=python3-venv
	@scripts/rig vllm-router smg
	cargo bench --locked --bench bench -- peers

bench-replicas: build-tools
	@scripts/need redis-server
	cargo bench --locked --bench bench -- redis replicas

bench-webhook: build-tools
	@scripts/rig kubernetes
	cargo bench --locked --bench bench -- reviews creates

# TRACES names three trace files; without it the traffic is generated.
goodput: build-tools
	cargo run --locked --release -- simulate $(addprefix --trace ,$(TRACES)) --suite --plot target/goodput.svg

# Rewrites the files that are made from the configuration's types.
generate: build-tools
	UPDATE=1 cargo test --locked --workspace --lib reference

build-tools:
	@scripts/need cc=build-essential cmake
