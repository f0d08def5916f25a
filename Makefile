# The front door. `make help` lists the targets; CMake does the work.

BUILD ?= build
PREFIX ?= /usr/local
CUDA_ARCHS ?= 80 89 90 100 120
WERROR ?= OFF
JOBS ?= $(shell nproc)
TARGETS ?= all
CMAKE_FLAGS ?=
CTEST_FLAGS ?=
PACKAGES ?=
MPIRUN ?=
DEVICE ?= cpu
PYTEST_FLAGS ?=

EPCCL_DEPS ?= $(CURDIR)/deps
export EPCCL_DEPS JOBS
export PATH := $(EPCCL_DEPS)/bin:$(PATH)
MAKEFLAGS += --no-print-directory

CONFIGURATION := -DEPCCL_DEPS='$(EPCCL_DEPS)' -DEPCCL_CUDA_ARCHS='$(CUDA_ARCHS)' -DEPCCL_WERROR=$(WERROR) $(CMAKE_FLAGS)
CTEST = ctest --test-dir '$(BUILD)$(1)' --output-on-failure --no-tests=error $(CTEST_FLAGS)
HOST_TESTS = $(CTEST) -L host --parallel $(JOBS)
RDMA_TESTS := SOFT_ROCE_TIMEOUT=1200 tools/with-soft-roce $(CTEST) -L rdma
COMMA := ,

.NOTPARALLEL:
.PHONY: all setup configure run test test-host test-gpu test-rdma test-asan test-tsan lint format measure clean help
.PHONY: test-aarch64 test-frameworks test-nodes asan tsan soak fuzz report install pkg test-pkg abi needs-python needs-mpi
.PHONY: needs-libfabric

all: configure ## build the library, the plugin, the tools and the tests (or only TARGETS)
	@cmake --build '$(BUILD)' --parallel $(JOBS) --target $(TARGETS)

setup: ## install what the other targets on the command line need (alone: what any target needs)
	@tools/setup $(filter-out setup,$(MAKECMDGOALS))

# CMake keeps what it has found. So it starts without its cache when the flags change, or setup has installed anything.
WANTED = { echo "$(CONFIGURATION)"; cat '$(EPCCL_DEPS)/installed' 2>/dev/null; true; }
configure:
	@wanted=$$($(WANTED)); if [ "$$(cat '$(BUILD)/configuration' 2>/dev/null)" != "$$wanted" ]; then \
	  rm -f '$(BUILD)/configuration' '$(BUILD)/CMakeCache.txt' && \
	  cmake -S . -B '$(BUILD)' $$(command -v ninja >/dev/null && echo -GNinja) $(CONFIGURATION) && \
	  echo "$$wanted" >'$(BUILD)/configuration'; \
	elif [ -e '$(BUILD)/left-out/mpi' ] && command -v mpicc >/dev/null; then \
	  cmake '$(BUILD)'; \
	fi

# Fails if CMake has left the part out (cmake/parts.cmake). It looks again first, for what was installed by hand.
needs-python needs-mpi needs-libfabric: needs-%: configure
	@if [ -e '$(BUILD)/left-out/$*' ]; then rm '$(BUILD)/configuration' && $(MAKE) configure; fi
	@if [ -e '$(BUILD)/left-out/$*' ]; then cat '$(BUILD)/left-out/$*' >&2; exit 1; fi

run: ## run a checked sweep on four ranks: on the GPU if there is one, else on the CPU
	@$(MAKE) all TARGETS=epccl-perf
	'$(BUILD)/bin/epccl-perf' -t 4 --tokens 1,32,512 --hidden 2048 --experts 64 --layout rank,expert,masked

test: needs-python needs-mpi needs-libfabric all ## run all tests; those that need a GPU or the Soft-RoCE guest are skipped aloud without one
	$(HOST_TESTS)
	$(CTEST) -L gpu
	@$(RDMA_TESTS) || { [ $$? = 125 ] && tests/runner/allowed-skips rdma 'no Soft-RoCE guest' && \
	  echo "SKIPPED: the RDMA tests, because the Soft-RoCE guest does not run here"; }

test-host: needs-python needs-mpi needs-libfabric all ## run the tests that need neither a GPU nor RDMA
	$(HOST_TESTS)

test-gpu: needs-python all ## run the GPU tests, and fail without a GPU
	EPCCL_TEST_REQUIRE_GPU=1 $(CTEST) -L gpu

test-frameworks: needs-python ## run the MoE code of pinned frameworks on epccl; on the GPU with DEVICE=cuda
	@$(MAKE) all TARGETS=epccl-python
	PYTHONPATH='$(abspath $(BUILD))/python:$(EPCCL_DEPS)/frameworks' PATH="$(EPCCL_DEPS)/python/bin:$$PATH" \
	  python3 tests/frameworks/run.py $(DEVICE) $(PYTEST_FLAGS)

test-rdma: all ## run the verbs tests on Soft-RoCE, in an emulated guest
	$(RDMA_TESTS)

test-nodes: needs-libfabric all ## run every API case on Soft-RoCE with every pair of topology and wire
	SOFT_ROCE_TIMEOUT=3000 tools/with-soft-roce $(CTEST) -L wires

# QEMU cannot start a program from within another, so these are the tests that do not.
AARCH64_TESTS := base_test protocol_test cpu_test net_test proxy_test

test-aarch64: ## cross-compile what is installed for 64-bit Arm, and run host tests and a checked sweep under QEMU
	@$(MAKE) all BUILD='$(BUILD)-aarch64' TARGETS='epccl-installed $(AARCH64_TESTS)' CMAKE_FLAGS='$(CMAKE_FLAGS) \
	  --toolchain cmake/aarch64.cmake -DEPCCL_BUILD_PYTHON=OFF -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON'
	$(call CTEST,-aarch64) -L qemu --parallel $(JOBS)

# The kernels are not instrumented, so ccache shares them with the main build. MPI is not either, and is left out.
SANITIZED = $(MAKE) all BUILD='$(BUILD)-$@' \
            CMAKE_FLAGS='$(CMAKE_FLAGS) -DEPCCL_SANITIZE=$(1) -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON'

asan:
	@$(call SANITIZED,address$(COMMA)undefined)

tsan:
	@$(call SANITIZED,thread)

test-asan: asan ## run the host tests under AddressSanitizer and UndefinedBehaviorSanitizer
	$(call HOST_TESTS,-asan)

test-tsan: tsan ## run the host tests under ThreadSanitizer
	$(call HOST_TESTS,-tsan)

soak: ## run random steps on real processes and kill some; SOAK_FLAGS=--help lists the choices
	@$(MAKE) all TARGETS=soak_test
	'$(BUILD)/tests/soak_test' $(SOAK_FLAGS)

FUZZ_TARGETS ?= text wire proxy verbs
FUZZ_SECONDS ?= 600

fuzz: ## fuzz the parsers with libFuzzer, each of FUZZ_TARGETS for FUZZ_SECONDS
	@$(MAKE) all TARGETS=fuzz_test BUILD='$(BUILD)-fuzz' WERROR=OFF CMAKE_FLAGS='$(CMAKE_FLAGS) -DCMAKE_C_COMPILER=clang \
	  -DCMAKE_CXX_COMPILER=clang++ -DEPCCL_SANITIZE=fuzzer-no-link,address,undefined'
	cd '$(BUILD)-fuzz' && for target in $(FUZZ_TARGETS); do mkdir -p corpus/$$target && \
	  tests/fuzz_test --target=$$target -max_total_time=$(FUZZ_SECONDS) -max_len=2048 -print_funcs=0 corpus/$$target || exit; done

LINT_BUILD := $(if $(filter ON,$(WERROR)),$(BUILD),$(BUILD)-lint)

lint: ## build with warnings as errors, then check format, clang-tidy, scripts and folder layering
	@$(MAKE) needs-python needs-mpi needs-libfabric all BUILD='$(LINT_BUILD)' WERROR=ON
	@tests/scripts/scripts_test lint
	@tools/lint '$(LINT_BUILD)'

format: ## format the C++ and CUDA sources in place
	git ls-files -z --cached --others --exclude-standard '*.h' '*.c' '*.cc' '*.cu' '*.cuh' | xargs -0 clang-format -i

measure: ## measure the published figures on one GPU, beside their targets, and redraw their chart
	@$(MAKE) all TARGETS='all proxy_bench'
	@$(MAKE) all TARGETS=epccl-perf BUILD='$(BUILD)-delay' CMAKE_FLAGS='$(CMAKE_FLAGS) -DEPCCL_LINK_DELAY_NS=2000'
	@$(MAKE) all TARGETS=epccl-perf BUILD='$(BUILD)-long-delay' CMAKE_FLAGS='$(CMAKE_FLAGS) -DEPCCL_LINK_DELAY_NS=4000'
	tools/measure --build '$(BUILD)' --json '$(BUILD)/figures.json'; status=$$?; \
	  [ $$status = 1 ] || tools/chart '$(BUILD)/figures.json' && exit $$status

report: ## check and time a cluster with MPIRUN='mpirun -n GPUS ...', and write a report to send
	$(if $(MPIRUN),,$(error say how to start one process for each GPU, as in MPIRUN='mpirun -n 16 --hostfile hosts'))
	@$(MAKE) needs-mpi all
	tools/cluster-report --build '$(BUILD)' -- $(MPIRUN)

install: ## install the header, the libraries, the tools, and pkg-config and CMake files under PREFIX
	@$(MAKE) all TARGETS=epccl-installed
	cmake --install '$(BUILD)' --prefix '$(PREFIX)'

pkg: needs-libfabric ## build a tarball, a Debian package and the wheels (or only PACKAGES) into BUILD/pkg
	@$(MAKE) all TARGETS=epccl-installed
	pkg/build '$(BUILD)' $(PACKAGES)

test-pkg: pkg ## unpack each package outside the checkout, and run a checked step from it
	tests/package/package_test '$(BUILD)' $(PACKAGES)

abi: ## add the header's new functions, constants and fields to pkg/abi.txt; refuses any other change
	@$(MAKE) all TARGETS=abi

clean: ## remove the BUILD folder and its lint, sanitizer, benchmark and wheel twins
	@for folder in '$(BUILD)' '$(BUILD)-lint' '$(BUILD)-asan' '$(BUILD)-tsan' '$(BUILD)-fuzz' '$(BUILD)-delay' '$(BUILD)-long-delay' \
	  '$(BUILD)-wheel' '$(BUILD)-aarch64'; do \
	  if [ -e "$$folder/CMakeCache.txt" ]; then rm -rf "$$folder"; fi; \
	done

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16
