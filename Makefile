PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROTOS := $(patsubst %,.src/trimfleet/%,$(wildcard proto/v1/*.proto))
PROTOC = $(BIN)/python -m grpc_tools.protoc -I .src --python_out=$1 --pyi_out=$1 --grpc_python_out=$1 \
	$(PROTOS) .src/trimfleet/server/protocol/wire/inference.proto
BASELINE := tests/compatibility/api.binpb
BREAKING = $(BIN)/buf breaking --against $(BASELINE)

.PHONY: demo test test-sweeps test-slurm lint stubs baseline reference fixtures go-client gpu-check pretrained-filter

# Tunes ResNet-18 from an empty store, then loads and runs the result.
demo: $(VENV)/with-bench build/models/resnet18.onnx
	rm -rf build/demo/state
	$(BIN)/trimfleet tune build/models/resnet18.onnx --out build/demo/resnet18 --state build/demo/state --time 60s
	$(BIN)/python examples/run_tuned.py build/demo/resnet18

test: $(VENV)/with-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not (quiet or gpu or rapl or slurm or sweep)' $(ARGS)
	$(BIN)/pytest -m 'quiet or gpu or rapl'

test-sweeps: $(VENV)/with-test
	$(BIN)/pytest --numprocesses 2 -m 'sweep and not (quiet or gpu or rapl or slurm)' $(ARGS)

# Slurm listens on every interface, so the tests run in namespaces that have only loopback.
test-slurm: $(VENV)/with-test
	unshare --net --uts --pid --fork --mount-proc $(BIN)/pytest -m slurm $(ARGS)

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CC) -std=gnu11 -O2 -Wall -Wextra -Werror -c runtime/c/runtime.c -o /dev/null
	$(CC) -std=gnu11 -O2 -Wall -Wextra -Werror -I runtime/c -c server/engine/c/dispatcher.c -o /dev/null
	$(BIN)/buf lint
	$(BREAKING)
	rm -rf build/stubs && mkdir -p build/stubs
	$(call PROTOC,build/stubs)
	for stubs in proto/v1 server/protocol/wire; do \
		diff -r -x '*.proto' -x '__*' build/stubs/trimfleet/$$stubs $$stubs || { echo 'Run: make stubs'; exit 1; }; \
	done

stubs: $(VENV)/with-lint
	$(call PROTOC,.src)

# Adds new fields and public names to what must be kept. Refuses if an old one is gone.
baseline: $(VENV)/with-lint $(VENV)/with-test
	$(BREAKING)
	PYTHONPATH=tests $(BIN)/python -P -m compatibility.public_names
	$(BIN)/buf build --exclude-source-info --output $(BASELINE)

# docs/commands.md and docs/config.md.
reference: $(VENV)/with-test
	PYTHONPATH=tests $(BIN)/python -P -m support.reference

# Once for each release: files that later ones must open.
fixtures: $(VENV)/with-test
	PYTHONPATH=tests $(BIN)/python -P -m compatibility.make_fixtures

# Builds in GOPATH mode, against the Go libraries that the system's packages put in GO_LIBRARIES.
GO_LIBRARIES ?= /usr/share/gocode
GO_BUILD ?= build/go
GO_NAMES := $(patsubst .src/%,M%=trimfleet/proto/v1,$(PROTOS))
go-client:
	rm -rf "$(GO_BUILD)/src" && mkdir -p "$(GO_BUILD)/src"
	protoc -I .src --go_out="$(GO_BUILD)/src" --go-grpc_out="$(GO_BUILD)/src" \
		$(GO_NAMES:%=--go_opt=%) $(GO_NAMES:%=--go-grpc_opt=%) $(PROTOS)
	GO111MODULE=off GOPATH="$$(realpath "$(GO_BUILD)"):$(GO_LIBRARIES)" \
		go build -o "$(GO_BUILD)/go-client" examples/go-client/main.go

# A bundle for a host that has only Python and a driver. TARGET is a GPU's architecture, or cpu.
# ARGS=--help lists what else can be chosen.
TARGET ?= cuda:sm_90
gpu-check: $(VENV)/with-cuda
	$(BIN)/python -m benchmarks.gpu_check.pack "$(TARGET)" build/gpu-check.tar.gz $(ARGS)

# From benchmarks/recorded/training-*, which `python -m benchmarks.record_training` measures.
pretrained-filter: $(VENV)/with-bench
	$(BIN)/python -m benchmarks.pretrain filter/pretrained.safetensors

# ONLY=case measures one case again; other finished cases are taken from build/bench.
# KEEP=1 makes bench-shapes time the models that it tuned before.
bench-%: $(VENV)/with-bench
	@$(BIN)/python -m benchmarks.$* $(ONLY)

bench-old-jobs: bench-old_jobs ;

# These use the tests' stand-ins for a GPU.
bench-gpu-%: $(VENV)/with-bench
	@PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m benchmarks.gpu_$* $(ONLY)

build/models/%.onnx: | $(VENV)/with-bench
	$(BIN)/python -m benchmarks.models $*

.PRECIOUS: $(VENV)/with-%
$(VENV)/with-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]' >&2
	touch $@
