# Further flags for the benchmark, such as the names of scenarios.
BENCH_FLAGS ?=

.PHONY: bench

bench: build ## Measure Berth against its speed and memory targets
	-tools/install.sh test
	bin/berth-sim bench $(BENCH_FLAGS)
