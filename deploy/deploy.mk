# Tools, the image, the manifests and the test cluster. The top Makefile includes this.

IMAGE ?= berth:$(VERSION)
# docker, podman or buildah.
BUILDER ?= $(firstword $(shell command -v docker podman buildah) docker)
# Such as --platform linux/amd64,linux/arm64 --push, or --build-arg BASE_IMAGE=...
IMAGE_FLAGS ?=
# azure or vsphere. Empty means both for e2e, and azure for cluster.
CLOUD ?=
# A pattern that picks e2e tests by name.
RUN ?=

.PHONY: tools image manifests e2e cluster cluster-down

tools: ## Install every program that the tests need
	tools/install.sh test e2e kernel lint

image: ## Build the container image, named IMAGE
	$(BUILDER) build --build-arg VERSION=$(VERSION) --tag $(IMAGE) $(IMAGE_FLAGS) .

manifests: ## Render deploy/manifests from the chart
	tools/install.sh helm
	$(GO) test ./deploy -count=1 -run TestManifestsAreCurrent -update

e2e: build ## Test on a real Kubernetes cluster (needs root)
	tools/install.sh e2e
	$(GO) test -tags e2e -ldflags='-s -w' ./tests/e2e -count=1 -v -timeout 25m -parallel 16 -run '$(RUN)' -cloud '$(CLOUD)'

cluster: build ## Start that cluster, and leave it up
	tools/install.sh e2e
	$(GO) build -ldflags='-s -w' -o bin/berth-cluster ./tests/e2e/cluster
	bin/berth-cluster up $(or $(CLOUD),azure)

cluster-down: ## Remove that cluster
	$(GO) build -ldflags='-s -w' -o bin/berth-cluster ./tests/e2e/cluster
	bin/berth-cluster down
