PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
export PIP_DISABLE_PIP_VERSION_CHECK := 1
# Parallel test workers share the cores, so idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -n auto --maxprocesses 8
CPP := $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

# The demo and the benchmark build CUDA for the cards in this machine, if it has any of 8.0 or later.
CARDS := $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^([89]|[1-9][0-9])\.[0-9]$$'))
# NVIDIA's installers leave nvcc off the PATH.
demo bench: export PATH := $(PATH):$(or $(CUDA_HOME),/usr/local/cuda)/bin
demo bench: export TORCH_CUDA_ARCH_LIST ?= $(CARDS)
demo bench: export TORCHRAGGED_CUDA ?= $(if $(CARDS),1,0)
test lint: export TORCH_CUDA_ARCH_LIST ?= 8.0;9.0

BUILD := $(BIN)/python setup.py -q build_ext --inplace

.PHONY: demo bench test lint test-all format clean

demo: $(VENV)/demo.installed
	@echo "Building whatever has changed. The log is build/demo.log."
	@mkdir -p build && $(BUILD) >build/demo.log || { cat build/demo.log; exit 1; }
	$(BIN)/python -m torchragged compare $(ARGS)

bench: $(VENV)/dev.installed
	$(BUILD)
	$(BIN)/python benchmarks/run.py $(ARGS)

test: $(VENV)/dev.installed
	$(BUILD)
	$(PYTEST) $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BUILD)
	$(BIN)/python scripts/clang_tidy.py

# Every CUDA target, the long runs, other processors, other torch versions and the ways to install.
test-all: $(VENV)/dev.installed
	TORCH_CUDA_ARCH_LIST= $(BUILD)
	$(PYTEST) -m '' --ignore tests/install $(ARGS)
	$(BIN)/python -m pytest -q -m '' tests/install

format: $(VENV)/dev.installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf build python/torchragged/*.so

$(VENV)/tools.installed:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q 'setuptools>=77' 'torch>=2.11' numpy pybind11 ninja cmake
	touch $@

$(VENV)/demo.installed: $(VENV)/tools.installed pyproject.toml
	@echo "Compiling the kernels, which takes a few minutes."
	$(BIN)/pip install -q --no-build-isolation -e '.[demo]'
	touch $@

# The tests read only CuTe's headers from nvidia-cutlass.
$(VENV)/dev.installed: $(VENV)/tools.installed pyproject.toml
	$(BIN)/pip install -q --no-build-isolation -e '.[dev]'
	$(BIN)/pip install -q --no-deps nvidia-cutlass==4.2.0.0
	touch $@
