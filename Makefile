# nginx, HAProxy and the like install into sbin.
export PATH := $(PATH):/usr/sbin
JS := .rigs/js/node_modules/.bin
POSTGRES := pg_ctlcluster=postgresql
RELEASE = anteroom-$(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)-$(shell rustc --print host-tuple)

.PHONY: demo test e2e lint audit fuzz soak release image dist bench bench-engine bench-peers bench-priority bench-replicas bench-store \
	bench-webhook goodput matrix autoscaling generate build-tools

demo: build-tools
	cargo run --locked -- demo

# Most tests wait on other processes, so more run at once than there are cores.
test: build-tools
	@scripts/need curl redis-server $(POSTGRES)
	cargo test --locked --workspace -- --test-threads 6

# These tests run simulated engines against objectives in real time, so they get the machine to themselves.
ALONE := the_demo_s dry_run::

e2e: build-tools
	@scripts/need $(POSTGRES) python3=python3-venv npm redis-cli=redis-tools chromium chromedriver=chromium-driver
	@scripts/rig python js-clients llama model valkey kubernetes helm prometheus
	.rigs/prometheus/bin/promtool test rules deploy/alerts.test.yaml
	cargo test --locked --workspace --test it -- --ignored --test-threads 3 $(addprefix --skip ,$(ALONE))
	cargo test --locked --workspace --test it -- --ignored --test-threads 1 $(ALONE)
	.rigs/python/bin/pytest e2e

lint: build-tools
	@scripts/need shellcheck python3=python3-venv npm
	@scripts/rig python js helm cargo-deny
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	.rigs/cargo-deny/bin/cargo-deny check --hide-inclusion-graph bans licenses sources
	shellcheck .ci/run deploy/image-root $(filter-out %.py,$(wildcard scripts/*))
	.rigs/python/bin/ruff check e2e
	.rigs/python/bin/ruff check --config e2e/pyproject.toml scripts
	.rigs/python/bin/ruff format --config e2e/pyproject.toml --check e2e scripts
	.rigs/python/bin/mypy --config-file e2e/pyproject.toml e2e/fetch_model.py scripts/layers.py
	python3 -B -m doctest scripts/layers.py
	scripts/layers.py controller server webhook,queue,autoscale kube policy inventory
	scripts/layers.py gateway server frontend lifecycle upstream scheduler telemetry
	$(JS)/biome ci --error-on-warnings
	$(JS)/tsc --allowJs --checkJs --noEmit --strict --target esnext --module nodenext admin/dashboard/*.js
	.rigs/helm/bin/helm lint --quiet --strict deploy/chart

# Apart from lint, since it fetches the advisory database, which changes by itself.
audit:
	@scripts/rig cargo-deny
	.rigs/cargo-deny/bin/cargo-deny check advisories

fuzz: build-tools
	scripts/fuzz 120

# MINUTES sets its length.
soak: build-tools
	cargo bench --locked --package anteroom --bench bench -- soak

release: build-tools
	cargo build --locked --release --package anteroom

# Runs a gateway's tests and a controller's from the image.
image: release
	@scripts/need buildah
	@scripts/rig kubernetes helm
	scripts/image target/release/anteroom streaming:: workloads_are_judged

dist: release
	rm -rf target/dist && mkdir -p target/dist/$(RELEASE)
	cp -R target/release/anteroom README.md CHANGELOG.md LICENSE docs deploy target/dist/$(RELEASE)
	mkdir -p target/dist/$(RELEASE)/config target/dist/$(RELEASE)/loadtest
	cp -R loadtest/engines target/dist/$(RELEASE)/loadtest
	cp -R config/examples config/gateway.schema.json target/dist/$(RELEASE)/config
	cd target/dist && tar -czf $(RELEASE).tar.gz $(RELEASE) && sha256sum $(RELEASE).tar.gz | tee SHA256SUMS

bench: build-tools
	@scripts/need nginx=nginx-light
	cargo bench --locked --package anteroom --bench bench -- cpu memory decisions

bench-engine: build-tools
	@scripts/need python3=python3-venv
	@scripts/rig python llama model
	cargo build --locked
	.rigs/python/bin/pytest --capture no e2e/bench_engine.py

bench-peers: build-tools
	@scripts/need haproxy python3=python3-venv
	@scripts/rig vllm-router smg
	cargo bench --locked --package anteroom --bench bench -- peers

bench-priority: build-tools
	cargo bench --locked --package anteroom --bench bench -- priority

bench-replicas: build-tools
	@scripts/need redis-server
	cargo bench --locked --package anteroom --bench bench -- redis replicas

bench-store: build-tools
	@scripts/need $(POSTGRES)
	cargo bench --locked --package anteroom --bench bench -- store-cpu reports delays churn batch kills

bench-webhook: build-tools
	@scripts/rig kubernetes helm
	cargo bench --locked --package anteroom --bench bench -- reviews creates held

# TRACES names trace files, for goodput three; without it the traffic is generated.
goodput: build-tools
	cargo run --locked --release -- simulate $(addprefix --trace ,$(TRACES)) --suite --plot target/goodput.svg

# ENGINES names tables, shipped or files. SHAPES and SEEDS narrow the run; CELLS=1 prints every cell.
matrix: build-tools
	cargo run --locked --release -- simulate $(addprefix --engine ,$(ENGINES)) --matrix $(SHAPES) \
		$(addprefix --seeds ,$(SEEDS)) $(if $(CELLS),--cells)

# ENGINES and SEEDS are as for matrix. CACHE=1 gives the engines a prefix cache.
priority: build-tools
	cargo run --locked --release -- simulate $(addprefix --engine ,$(ENGINES)) --priority \
		$(addprefix --seeds ,$(SEEDS)) $(if $(CACHE),,--no-prefix-cache)

# EXPERIMENTS narrows the run to some of traces, ramp, sharing and steady. QUICK=1 tries fewer HPAs.
autoscaling: build-tools
	cargo run --locked --release -- simulate $(addprefix --trace ,$(TRACES)) --autoscale $(EXPERIMENTS) \
		$(if $(QUICK),--quick) --plot target/autoscaling.svg

# Rewrites the files that are made from the configuration's types.
generate: build-tools
	UPDATE=1 cargo test --locked --workspace --lib reference
	cargo run --locked --quiet -- crds > deploy/chart/crds/anteroom.yaml

build-tools:
	@scripts/need cc=build-essential cmake
