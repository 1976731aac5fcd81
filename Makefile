# Every target installs what it needs first. ARGS goes to the command as it is: make train ARGS='train.seed=1'.
PYTHON ?= python3
VENV ?= .venv
RECIPE ?= data/fineweb-edu-qwen
CONFIG ?= qwen/4x7
BENCHMARKS ?= train_model train_whole gradient_precision prepare_data evaluate_sweep analyze_skips generate sync growth
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# Names and paths reach the shell through the environment, so that spaces and quotes in them stay text.
export RECIPE CONFIG STUDY MODEL OUT CLUSTER
ON_CLUSTER = $(if $(CLUSTER),--cluster "$$CLUSTER")
needs = $(if $($(1)),,$(error make $@ needs $(1), as in: make $@ $(1)=$(2)))

.PHONY: help setup demo data train eval study report ui check test test-slow test-cluster test-all test-gpu bench

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1|\2/p' Makefile | awk -F'|' '{printf "%-18s %s\n", $$1, $$2}'

setup: $(INSTALLED) ## Install the tested versions into .venv

# torch goes first: DeepSpeed's build looks for it.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Looped needs Python 3.11 or later; name one with PYTHON=")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check $$(grep '^torch==' constraints.txt)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev,bench]'
	touch $@

demo: setup ## Train and compare tiny models, offline, in minutes
	$(BIN)/looped demo $(ARGS)

data: setup ## Fetch and pack RECIPE [CLUSTER]
	$(BIN)/looped data prepare "$$RECIPE" $(ON_CLUSTER) $(ARGS)

train: setup ## Train or resume CONFIG [CLUSTER]
	$(BIN)/looped train "$$CONFIG" $(ON_CLUSTER) $(ARGS)

eval: setup ## Score the run or model MODEL at 1 to 3K loops, into OUT (runs/evals/MODEL) [CLUSTER]
	$(call needs,MODEL,runs/NAME)
	$(BIN)/looped eval "$$MODEL" --out "$${OUT:-runs/evals/$${MODEL#runs/}}" $(ON_CLUSTER) $(ARGS)

study: setup ## Take STUDY from data to report [CLUSTER]
	$(call needs,STUDY,history)
	$(BIN)/looped study "$$STUDY" $(ON_CLUSTER) $(ARGS)

report: setup ## Write the report of STUDY, or of every study in runs/
	$(BIN)/looped report "$${STUDY:-runs}" $(ARGS)

ui: setup ## Open MLflow on runs/
	$(BIN)/looped ui $(ARGS)

check: setup ## Lint, format and type checks
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: setup ## The tests
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-slow: setup ## The tests that install Looped, download a real model or drive a browser
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m slow $(ARGS)

test-cluster: setup ## The tests on a real Slurm in network namespaces; needs root
	OMP_NUM_THREADS=1 $(BIN)/pytest -m cluster $(ARGS)

# A third process, since the Slurm tests mostly wait.
test-all: setup ## All three kinds of test at once, as CI runs them
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m 'not gpu' $(ARGS)

test-gpu: setup ## The tests that need a GPU, and then the training benchmark on it
	$(BIN)/pytest -m gpu $(ARGS)
	$(BIN)/python -m benchmarks.train_model bf16 speed

bench: setup ## Every benchmark beside its peer; needs an idle machine and LOOPED_TEST_DATA
	@set -e; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python -m benchmarks.$$name; done
