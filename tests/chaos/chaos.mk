.PHONY: chaos

# Seeds to run: one, such as 7, or a range.
SEEDS ?= 1-20

chaos: build ## Run the long chaos test on both simulated clouds (needs root)
	tools/install.sh filesystems
	CI=true $(GO) test -count=1 -v -timeout 3h -parallel 8 $(TEST_FLAGS) ./tests/chaos -long -seeds '$(SEEDS)'
