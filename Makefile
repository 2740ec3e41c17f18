GO ?= go
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
BERTH_TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/berth/tools
# Further flags for `go test`, such as -v or -run PATTERN.
TEST_FLAGS ?=
FUZZ_TIME ?= 10s

export GO BERTH_TOOLS
export CGO_ENABLED = 0
# Tests that start berth use the one built here.
export BERTH_BINARY = $(CURDIR)/bin/berth

.PHONY: build demo test race-cache test-kernel test-live fuzz lint help

# gRPC's tracing pulls in templates, which keep the linker from dropping 30 MB of unused methods.
build: ## Build bin/berth and bin/berth-sim
	$(GO) build -tags grpcnotrace -ldflags='-s -w -X github.com/berth-csi/berth/internal/version.stamp=$(VERSION)' -o bin/ ./cmd/berth ./cmd/berth-sim
	@ln -sf berth bin/kubectl-berth

demo: build ## Move a volume between two VMs on both simulated clouds
	@if [ "$$(id -u)" = 0 ]; then tools/install.sh filesystems || true; fi
	bin/berth-sim demo

# A tool that cannot be installed makes its tests skip, or fail when CI=true.
test: build ## Run the tests, with the race detector
	-tools/install.sh test
	CGO_ENABLED=1 $(GO) test -race -vet=off -timeout 20m $(TEST_FLAGS) ./...

# Compiles what `make test` will need, and runs nothing.
race-cache:
	CGO_ENABLED=1 $(GO) list -race -export -deps -test ./... >/dev/null

test-kernel: ## Test the node's packages on a real kernel under QEMU
	-tools/install.sh kernel
	$(GO) test -tags kernel -count=1 -v -timeout 15m ./tests/kernel

test-live: ## Test a back end on your own cloud: CLOUD=... CLOUD_CONFIG=FILE [NODE_ID=...]
	$(GO) test -count=1 -v -timeout 60m ./tests/contract -cloud '$(CLOUD)' -cloud-config '$(abspath $(CLOUD_CONFIG))' -node-id '$(NODE_ID)'

fuzz: ## Fuzz each parser for FUZZ_TIME
	tools/fuzz.sh $(FUZZ_TIME)

lint: ## Run go vet and golangci-lint on all code
	tools/install.sh lint
	$(GO) vet -tags e2e,kernel ./...
	$(BERTH_TOOLS)/bin/golangci-lint run

help: ## List the targets
	@grep -hE '^[a-z0-9-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 16

include deploy/deploy.mk tests/chaos/chaos.mk internal/sim/bench/bench.mk
