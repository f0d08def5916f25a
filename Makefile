# The front door. `make help` lists the targets; CMake does the work.

BUILD ?= build
PREFIX ?= /usr/local
CUDA_ARCHS ?= 80 90 100
WERROR ?= OFF
JOBS ?= $(shell nproc)
TARGETS ?= all
CMAKE_FLAGS ?=
CTEST_FLAGS ?=

EPCCL_DEPS ?= $(CURDIR)/deps
export EPCCL_DEPS JOBS
export PATH := $(EPCCL_DEPS)/bin:$(PATH)
MAKEFLAGS += --no-print-directory

CONFIGURATION := -DEPCCL_DEPS='$(EPCCL_DEPS)' -DEPCCL_CUDA_ARCHS='$(CUDA_ARCHS)' -DEPCCL_WERROR=$(WERROR) $(CMAKE_FLAGS)
CTEST := ctest --test-dir '$(BUILD)' --output-on-failure --no-tests=error $(CTEST_FLAGS)
RDMA_TESTS := tools/with-soft-roce $(CTEST) -L rdma
COMMA := ,

.NOTPARALLEL:
.PHONY: all setup configure run test test-host test-gpu test-rdma test-asan test-tsan lint format measure install clean help

all: configure ## build the library, the plugin, the tools and the tests (or only TARGETS)
	@cmake --build '$(BUILD)' --parallel $(JOBS) --target $(TARGETS)

setup: ## install what the other targets on the command line need (alone: what any target needs)
	@tools/setup $(filter-out setup,$(MAKECMDGOALS))

# Configures from nothing when the flags change, so that a flag left out is forgotten.
configure:
	@if [ "$$(cat '$(BUILD)/configuration' 2>/dev/null)" != "$(CONFIGURATION)" ]; then \
	  rm -f '$(BUILD)/configuration' && \
	  cmake --fresh -S . -B '$(BUILD)' $$(command -v ninja >/dev/null && echo -GNinja) $(CONFIGURATION) && \
	  echo "$(CONFIGURATION)" >'$(BUILD)/configuration'; \
	fi

run: ## run a checked sweep on four ranks: on the GPU if there is one, else on the CPU
	@$(MAKE) all TARGETS=epccl-perf
	'$(BUILD)/bin/epccl-perf' -t 4 --tokens 1,32,512 --hidden 2048 --experts 64 --layout rank,expert,masked

test: all ## run all tests; those that need a GPU or the Soft-RoCE guest are skipped aloud without one
	$(CTEST) -L 'host|gpu'
	@$(RDMA_TESTS) || { [ $$? = 125 ] && [ -z "$$EPCCL_TEST_REQUIRE_RDMA" ] && \
	  echo "SKIPPED: the RDMA tests, because the Soft-RoCE guest does not run here"; }

test-host: all ## run the tests that need neither a GPU nor RDMA
	$(CTEST) -L host

test-gpu: all ## run the GPU tests, and fail without a GPU
	EPCCL_TEST_REQUIRE_GPU=1 $(CTEST) -L gpu

test-rdma: all ## run the verbs tests on Soft-RoCE, in an emulated guest
	$(RDMA_TESTS)

# The kernels are not instrumented, so ccache has them from the main build.
SANITIZED = $(MAKE) test-host BUILD='$(BUILD)-$(1)' CMAKE_FLAGS='$(CMAKE_FLAGS) -DEPCCL_SANITIZE=$(2)'

test-asan: ## run the host tests under AddressSanitizer and UndefinedBehaviorSanitizer
	@$(call SANITIZED,asan,address$(COMMA)undefined)

test-tsan: ## run the host tests under ThreadSanitizer
	@$(call SANITIZED,tsan,thread)

LINT_BUILD := $(if $(filter ON,$(WERROR)),$(BUILD),$(BUILD)-lint)

lint: ## build with warnings as errors, then check format, clang-tidy, scripts and folder layering
	@$(MAKE) all BUILD='$(LINT_BUILD)' WERROR=ON
	@tools/lint '$(LINT_BUILD)'

format: ## format the C++ and CUDA sources in place
	git ls-files -z --cached --others --exclude-standard '*.h' '*.c' '*.cc' '*.cu' '*.cuh' | xargs -0 clang-format -i

measure: ## measure the published figures on one GPU, beside their targets
	@$(MAKE) all TARGETS=epccl-perf
	@$(MAKE) all TARGETS=epccl-perf BUILD='$(BUILD)-delay' CMAKE_FLAGS='$(CMAKE_FLAGS) -DEPCCL_LINK_DELAY_NS=2000'
	tools/measure --build '$(BUILD)'

install: all ## install the header, the libraries and the tools under PREFIX
	cmake --install '$(BUILD)' --prefix '$(PREFIX)'

clean: ## remove the BUILD folder and its lint, sanitizer and benchmark twins
	@for folder in '$(BUILD)' '$(BUILD)-lint' '$(BUILD)-asan' '$(BUILD)-tsan' '$(BUILD)-delay'; do \
	  if [ -e "$$folder/CMakeCache.txt" ]; then rm -rf "$$folder"; fi; \
	done

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16
