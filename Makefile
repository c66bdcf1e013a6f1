# `make run` and `make test` set up all that they need, in .venv and build/.
PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/python -m pip --disable-pip-version-check
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: run test slow webgpu vllm mlx cuda harden neon macos emulate lint format sanitize wheel clean

# The GPU kernels take minutes to compile, so `run` and `test` leave them out on a machine with no GPU.
CUDA ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),AUTO,OFF)
CHECKED = -DRIDGELINE_CHECKED=ON -DRIDGELINE_WERROR=ON -DRIDGELINE_DEVELOPER=ON
PYTEST = pytest -q --numprocesses auto --maxprocesses 12 --dist worksteal
# More arguments for pytest.
TESTS ?=

run: $(VENV)/.build
	$(call install,release,-DRIDGELINE_CUDA=$(CUDA))
	@# A GPU benchmark keeps its arrays in PyTorch if that is there, and otherwise in CuPy.
	if [ $(CUDA) != OFF ] && command -v nvcc >/dev/null && ! python -c 'import torch' 2>/dev/null; then \
	  $(PIP) install --quiet "cupy-cuda$$(nvcc --version | sed -n 's/.*release \([0-9]*\).*/\1/p')x"; fi
	ridgeline bench

test: $(VENV)/.test
	$(call install,test,-DRIDGELINE_CUDA=$(CUDA) $(CHECKED))
	cmake --build build/test
	ctest --test-dir build/test --output-on-failure
	$(PYTEST) -m 'not (slow or webgpu or vllm or mlx_extension)' $(TESTS)
	if ridgeline info | grep -q 'hopper path'; then \
	  RIDGELINE_CUDA_PATH=portable $(PYTEST) -m 'gpu and not slow' $(TESTS); fi

# After `make test`: the sweeps over whole models and random programs.
slow:
	$(PYTEST) -m slow $(TESTS)

# After `make test`: the WebGPU back end's tests, on Dawn and on wgpu-native.
webgpu: WGPU = $(wildcard $(abspath $(VENV))/lib/python*/site-packages/wgpu/resources/libwgpu_native*)
webgpu:
	$(PYTEST) -m webgpu $(TESTS)
	RIDGELINE_WEBGPU_LIBRARY=$(WGPU) $(PYTEST) -m webgpu $(TESTS)
	RIDGELINE_WEBGPU_LIBRARY=$(WGPU) ctest --test-dir build/test --output-on-failure -R api

# After `make test`: the plug-in, in a real vLLM engine on the CPU.
vllm: $(VENV)/.vllm
	$(PIP) install --quiet --no-compile --no-deps --upgrade --target build/vllm/site 'vllm==0.36.*' xgrammar
	PYTHONPATH=build/vllm/site:tests/python $(PYTEST) tests/python/integrations/test_vllm.py $(TESTS)

# After `make test`: builds the extension for MLX beside the environment, and tests and lints it.
mlx: $(VENV)/.mlx $(VENV)/.lint
	$(PIP) install --quiet --no-build-isolation --no-deps --upgrade --target build/mlx/site \
	  -Cbuild-dir=$(abspath build/mlx/objects) ./bindings/mlx
	PYTHONPATH=build/mlx/site pytest -q tests/python/frameworks/test_mlx.py tests/python/cli/test_bench_frameworks.py $(TESTS)
	clang-tidy --quiet -p build/mlx/objects bindings/mlx/primitive.cpp

# Compiles the GPU kernels into a wheel, which needs nvcc but no GPU, and runs the C++ tests on that build.
cuda: $(VENV)/.build
	$(call build_wheel,cuda,-DRIDGELINE_CUDA=ON $(CHECKED))
	cmake --build build/cuda
	ctest --test-dir build/cuda --output-on-failure

# The C++ tests, with no GPU kernels, under the host's sanitizers.
harden: $(VENV)/.build
	$(call cpp_tests,address,-DRIDGELINE_SANITIZE=address$(comma)undefined -DCMAKE_CXX_FLAGS='-Og -g1')
	$(call cpp_tests,thread,-DRIDGELINE_SANITIZE=thread -DCMAKE_CXX_FLAGS='-Og -g1')

# The CPU kernels' tests for AArch64, under qemu-user.
neon: $(VENV)/.build
	$(call cpp_tests,neon,--toolchain cmake/Aarch64.cmake -DCMAKE_CXX_FLAGS=-O2,--target ridgeline_cpu_tests,-R cpu_)

# Compiles and links the C library and the Python extension for macOS on arm64. Neither can run here.
macos: $(VENV)/.macos
	export ZIG=$$(python -c 'import ziglang; print(ziglang.__path__[0])')/zig && \
	cmake -B build/macos -G Ninja --toolchain cmake/MacosArm64.cmake -DCMAKE_BUILD_TYPE=None -DRIDGELINE_CUDA=OFF \
	  -DRIDGELINE_PYTHON=ON -DCMAKE_CXX_FLAGS='-O0 -g0' && \
	cmake --build build/macos

# The GPU kernels' own tests, on the CPU. It installs beside the environment, which keeps the real build.
emulate: $(VENV)/.test
	CMAKE_ARGS='-DRIDGELINE_CUDA=EMULATED -DRIDGELINE_WEBGPU=OFF' $(PIP) install --verbose --no-build-isolation --no-deps --upgrade \
	  --target build/emulated/site -Cbuild-dir=build/emulated .
	for path in auto portable; do \
	  RIDGELINE_CUDA_PATH=$$path PYTHONPATH=build/emulated/site $(PYTEST) -m emulated $(TESTS) || exit; done

SOURCES = $(shell git ls-files -co --exclude-standard '*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh')

# After `make cuda`, whose build tells clang-tidy how each file is compiled.
lint: $(VENV)/.lint
	clang-format --dry-run --Werror $(SOURCES)
	ruff format --check .
	ruff check .
	mypy
	python tools/tidy.py build/cuda

format: $(VENV)/.lint
	clang-format -i $(SOURCES)
	ruff format .

# On a GPU, after `make test`. Without PyTorch's cache, each array is an allocation whose bounds the tool knows.
sanitize:
	for tool in memcheck racecheck synccheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    $$(test $$tool != synccheck || echo --num-cuda-barriers 64) \
	    --kernel-name kns=ridgeline pytest -q -m 'gpu and sanitize' -k 'not cupy' || exit; done

wheel: $(VENV)/.build
	$(call install,release,-DRIDGELINE_CUDA=AUTO)

clean:
	rm -rf build $(VENV)

# Builds the wheel in build/$1, with the CMake definitions $2.
define build_wheel
	CMAKE_ARGS='$2' $(PIP) wheel --verbose --no-build-isolation --no-deps --wheel-dir build/$1/dist -Cbuild-dir=build/$1 .
endef

# The same, and installs it.
define install
	$(call build_wheel,$1,$2)
	$(PIP) install --quiet build/$1/dist/*.whl
	$(PIP) install --quiet --force-reinstall --no-deps build/$1/dist/*.whl
endef

# Builds the C++ tests in build/$1, with the CMake arguments $2, and runs them. $3 and $4 may choose some.
comma = ,
define cpp_tests
	cmake -B build/$1 -G Ninja -DCMAKE_BUILD_TYPE=None -DRIDGELINE_CUDA=OFF -DRIDGELINE_WEBGPU=OFF -DRIDGELINE_DEVELOPER=ON $2
	cmake --build build/$1 $3
	ctest --test-dir build/$1 --output-on-failure --no-tests=error $4
endef

$(VENV)/.build: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet 'pip>=25.1'
	$(PIP) install --quiet --group build
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.macos $(VENV)/.mlx $(VENV)/.vllm: $(VENV)/.%: $(VENV)/.build
	$(PIP) install --quiet --no-compile --group $*
	touch $@
