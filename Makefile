# Every target builds the environment that it needs. Override these to use existing ones.
PYTHON ?= python3
# numba-dpex has no wheels past Python 3.11.
SYCL_PYTHON ?= python3.11
DPNP_PYTHON ?= $(PYTHON)
VENV ?= .venv/default
CUDA12_VENV ?= .venv/cuda12
DPNP_VENV ?= .venv/dpnp
SYCL_VENV ?= .venv/sycl
ONEDNN ?= .venv/onednn
NEWEST ?= .venv/python3.14
OCLOC ?= .venv/ocloc
POCL ?= .venv/pocl
QEMU ?= .venv/qemu
ARM ?= .venv/arm
WINE ?= .venv/wine
WINDOWS ?= .venv/windows
# The mirror that this system's apt uses.
DEBIAN ?= $(shell apt-get indextargets --no-release-info --format '$$(REPO_URI)' 'Release: bookworm' | head -n 1)

RUN = $(VENV)/bin/python
PYTEST_FLAGS ?= -n 2
PLATFORM_TESTS ?= tests/platforms
# Most of PyTorch and the GPU stacks is never imported, so modules are compiled as they are first used.
INSTALL = pip install -qq --no-compile
unexport PYTHONDONTWRITEBYTECODE
# conda-forge's oneDNN needs a newer libstdc++ than the one NumPy would load from the system.
WITH_ONEDNN = ONEDNN_LIBRARY=$(abspath $(ONEDNN))/lib/libdnnl.so LD_PRELOAD=$(abspath $(ONEDNN))/lib/libstdc++.so.6
# So does its PoCL, which takes the place of Intel's CPU device. The selector hides any GPU.
WITH_POCL = OCL_ICD_FILENAMES=$(abspath $(POCL))/lib/libpocl.so LD_PRELOAD=$(abspath $(POCL))/lib/libstdc++.so.6 ONEAPI_DEVICE_SELECTOR=opencl:cpu
# qemu is slow at SVE and at pointer authentication, which no kernel uses.
ON_ARM = LD_LIBRARY_PATH=$(abspath $(QEMU))/usr/lib/x86_64-linux-gnu $(QEMU)/usr/bin/qemu-aarch64 -cpu max,sve=off,pauth=off -L $(abspath $(ARM))
# Without these programs, Wine neither offers downloads, nor adds to the desktop's menus, nor waits in a debugger.
WITH_WINE = LD_LIBRARY_PATH=$(abspath $(WINE))/usr/lib/x86_64-linux-gnu WINEPREFIX=$(abspath $(WINDOWS))/wine WINEDEBUG=-all DISPLAY= \
	WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;ucrtbase=n,b"

.PHONY: demo test test-slow lint test-newest-python test-dpnp test-sycl test-pocl test-intel-compile test-cuda-compile test-cuda12-compile test-cuda test-onednn test-arm test-windows examples wheel-check bench asv-quick asv-compare

demo: $(VENV)/.has-numgemm
	$(RUN) -m numgemm

# These start processes and clusters, or compile much, so test-slow runs them.
LENGTHY = tests/process tests/api/test_typing.py tests/api/test_njit.py tests/test_examples.py tests/test_docs.py \
	tests/cpu/test_emulated.py tests/cpu/test_tuning.py tests/cpu/test_register_epilogues.py $(wildcard tests/api/test_dask*.py)

test: $(VENV)/.has-test $(VENV)/.has-dev
	$(RUN) -m pytest $(PYTEST_FLAGS) --ignore=tests/gpu $(addprefix --ignore=,$(LENGTHY)) -m "not slow"

test-slow: $(VENV)/.has-test $(VENV)/.has-dev
	$(RUN) -m pytest $(PYTEST_FLAGS) --ignore=tests/gpu -m slow
	$(RUN) -m pytest $(PYTEST_FLAGS) $(LENGTHY) -m "not slow"

lint: $(VENV)/.has-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache

# What reads Python's own structures or bytecode, and a kernel cache that two Pythons share.
test-newest-python: $(VENV)/.has-test $(NEWEST)/.has-test
	NUMGEMM_OTHER_PYTHON=$(abspath $(RUN)) $(NEWEST)/bin/python -m pytest $(PYTEST_FLAGS) \
		tests/process/test_cache.py tests/process/test_neighbours.py tests/api/test_repeated_calls.py \
		tests/calls/test_user_functions.py tests/api/test_njit.py tests/containers/test_stored.py tests/calls/test_array_likes.py \
		tests/capture/test_surroundings*.py

# For either SYCL stack. The first line fails where the device is missing, so that the tests cannot pass by being skipped.
define test_on_sycl
$1/bin/python -c "import numgemm as ng; ng.matmul([[1.0]], [[1.0]], device='sycl')"
$1/bin/python -m pytest $(PYTEST_FLAGS) --backend sycl -m shared --ignore=tests/gpu
$1/bin/python -m pytest $(PYTEST_FLAGS) --backend sycl tests/gpu/sycl
endef

test-dpnp: $(DPNP_VENV)/.has-current-stack
	$(call test_on_sycl,$(DPNP_VENV))
	$(DPNP_VENV)/bin/python -m pytest $(PYTEST_FLAGS) --backend sycl-as-gpu -m shared --ignore=tests/gpu

test-sycl: $(SYCL_VENV)/.has-pinned-stack
	$(SYCL_VENV)/bin/python -m pytest $(PYTEST_FLAGS) --ignore=tests/gpu -m "not slow"
	$(call test_on_sycl,$(SYCL_VENV))

test-pocl: $(DPNP_VENV)/.has-current-stack $(SYCL_VENV)/.has-pinned-stack $(POCL)/lib/libpocl.so
	$(WITH_POCL) $(DPNP_VENV)/bin/python -m pytest $(PYTEST_FLAGS) --backend pocl tests/gpu/sycl/test_pocl.py
	$(WITH_POCL) $(SYCL_VENV)/bin/python -m pytest $(PYTEST_FLAGS) --backend pocl tests/gpu/sycl/test_pocl.py -k own

test-intel-compile: $(VENV)/.has-test $(OCLOC)/.has-compiler
	OCLOC_ROOT=$(abspath $(OCLOC)) $(RUN) -m pytest $(PYTEST_FLAGS) -rP tests/gpu/intel

test-cuda-compile: $(VENV)/.has-test $(VENV)/.has-cuda
	$(RUN) -m pytest $(PYTEST_FLAGS) tests/gpu --ignore=tests/gpu/sycl --ignore=tests/gpu/intel

# A sample of each kind of kernel, but for compute capability 11.0, which came with CUDA 13.
# The first line fails where the tests would be skipped.
test-cuda12-compile: $(CUDA12_VENV)/.has-cuda12-stack
	$(CUDA12_VENV)/bin/python -c "from cuda.bindings import nvjitlink; assert nvjitlink.version()[0] == 12"
	$(CUDA12_VENV)/bin/python -m pytest $(PYTEST_FLAGS) tests/gpu/test_missing.py tests/gpu/cuda \
		-k "test_missing or each_family or products_compile or compiles_without_spills" \
		--deselect "tests/gpu/cuda/test_cuda_compile_mma.py::test_each_generation_compiles_without_spills[(11, 0)"

test-cuda: $(VENV)/.has-test $(VENV)/.has-dev $(VENV)/.has-cuda
	$(RUN) -m $(INSTALL) cupy-cuda13x "numba-cuda[cu13]"
	$(RUN) -m pytest $(PYTEST_FLAGS) --backend cuda -m shared --ignore=tests/gpu
	$(RUN) -m pytest $(PYTEST_FLAGS) --backend cuda tests/gpu --ignore=tests/gpu/sycl --ignore=tests/gpu/intel

test-onednn: $(VENV)/.has-test $(ONEDNN)/lib/libdnnl.so
	$(WITH_ONEDNN) $(RUN) -m pytest $(PYTEST_FLAGS) tests/onednn

# The first line fails where the tests of Arm's instructions would be skipped.
test-arm: $(QEMU)/.unpacked $(ARM)/.has-test
	$(ON_ARM) $(ARM)/usr/bin/python3.11 -c "from tests.backends import instruction_sets; assert 'neon_mmla' in instruction_sets()"
	$(ON_ARM) $(ARM)/usr/bin/python3.11 -m pytest $(PLATFORM_TESTS)

# Under Wine, Python's standard streams must be pipes.
test-windows: SHELL = bash -o pipefail
test-windows: $(WINDOWS)/.has-test $(WINDOWS)/.booted
	true | $(WITH_WINE) $(WINE)/usr/lib/wine/wine64 $(WINDOWS)/python.exe -m pytest $(PLATFORM_TESTS) 2>&1 | cat

examples: $(VENV)/.has-examples $(VENV)/.has-test $(VENV)/.has-dev
	$(RUN) -m pytest --exhaustive tests/test_generation.py tests/pytorch/test_real_model.py tests/pytorch/test_backend_real_models.py
	$(RUN) examples/accelerate_model.py
	$(RUN) examples/generate.py --weights int8 --tokens 24
	$(RUN) examples/embed.py
	$(RUN) examples/gram.py
	$(RUN) examples/search.py
	$(RUN) examples/simulate.py $(VENV)/simulation.png

# Runs the demo as a user would get it: from a wheel, in a new environment, outside the checkout.
wheel-check: $(VENV)/.has-dev
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(RUN) -m build --outdir "$$scratch" > /dev/null; \
	$(PYTHON) -m venv "$$scratch/venv"; cd "$$scratch"; \
	venv/bin/python -m $(INSTALL) numgemm-*-py3-none-any.whl; \
	venv/bin/python -m numgemm

# For example: make bench BENCH_FLAGS="models --threads 1 --plot models.png"
bench: $(VENV)/.has-bench $(ONEDNN)/lib/libdnnl.so
	$(WITH_ONEDNN) $(RUN) -m benchmarks $(BENCH_FLAGS)

# Runs benchmarks once, to show that they work. Where a group's cases share their code, one stands for all.
SAMPLED = Models|Programs|cold fuse|conv:|experts:|generation:|gguf-types:|compil(ed|ing):|transformers:|rows:|Devices
SAMPLES = Models.*res5 Programs.*sobel cold.fuse.*stencil Speed.*conv:.*res5 Speed.*experts:.OLMoE.down.int8,.one generation:.135M.Q8_0,.decoding \
	gguf-types:.Q4_K,.1.x compiled:.MiniLM.float32 transformers:.Experts,.eager Speed.*rows:.rms_norm.*768 hopper:.1024.bfloat16
asv-quick: $(VENV)/.has-bench
	$(RUN) -m asv machine --yes > /dev/null
	$(RUN) -m asv run --python=same --quick --show-stderr --dry-run --bench '^(?!.*($(SAMPLED)))' $(foreach x,$(SAMPLES),--bench '$x')

# One real comparison with release 0.2, which lacks the second case. The factor leaves speed out of its verdict.
asv-compare: $(VENV)/.has-bench
	$(RUN) -m asv machine --yes > /dev/null
	$(RUN) -m asv continuous --quick --show-stderr --factor 1000 --bench 'Reference.*gemm 256 float32' 48d72ce HEAD

$(VENV)/.has-numgemm: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m $(INSTALL) --editable .
	touch $@

$(VENV)/.has-%: $(VENV)/.has-numgemm
	$(RUN) -m $(INSTALL) --editable ".[$*]"
	touch $@

$(DPNP_VENV)/.has-current-stack: pyproject.toml
	$(DPNP_PYTHON) -m venv $(DPNP_VENV)
	$(DPNP_VENV)/bin/python -m $(INSTALL) --editable ".[dpnp,test]"
	touch $@

$(CUDA12_VENV)/.has-cuda12-stack: pyproject.toml
	$(PYTHON) -m venv $(CUDA12_VENV)
	$(CUDA12_VENV)/bin/python -m $(INSTALL) --editable ".[cuda12,test]"
	touch $@

$(SYCL_VENV)/.has-pinned-stack: pyproject.toml
	$(SYCL_PYTHON) -m venv $(SYCL_VENV)
	$(SYCL_VENV)/bin/python -m $(INSTALL) --editable ".[sycl,test]"
	touch $@

$(NEWEST)/.has-test: pyproject.toml
	micromamba create --yes --quiet --prefix $(abspath $(NEWEST)) --channel conda-forge python=3.14 pip
	$(NEWEST)/bin/python -m $(INSTALL) --editable ".[test]"
	touch $@

$(ONEDNN)/lib/libdnnl.so:
	micromamba create --yes --quiet --prefix $(abspath $(ONEDNN)) --channel conda-forge "onednn=3.*=omp*"

$(POCL)/lib/libpocl.so:
	micromamba create --yes --quiet --prefix $(abspath $(POCL)) --channel conda-forge "pocl-cpu=7.*"

# Unpacks Debian's packages, with what they need, beside the target. With lists of its own apt needs no root,
# and no other program sees what is unpacked.
APT = apt-get -qq -o Debug::NoLocking=true -o Dir::State::Lists=$(abspath $(@D))/apt/lists -o Dir::Cache=$(abspath $(@D))/apt $(APT_FLAGS)
define unpack
mkdir -p $(@D)/apt/lists/partial $(@D)/apt/archives/partial
-$(APT) update
$(APT) install --download-only --reinstall --no-install-recommends $1
set -e; for package in $(@D)/apt/archives/*.deb; do dpkg -x $$package $(@D); done
rm -r $(@D)/apt
touch $@
endef

# Intel's current GPU compiler is in Debian's unstable suite. Nothing counts as installed, so its C library comes too.
$(OCLOC)/.has-compiler: APT_FLAGS = -o Dir::Etc::SourceList=$(abspath $(@D))/sources.list -o Dir::Etc::SourceParts=- -o Dir::State::status=/dev/null
$(OCLOC)/.has-compiler:
	mkdir -p $(@D)
	echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(DEBIAN) sid main" > $(@D)/sources.list
	$(call unpack,intel-ocloc intel-opencl-icd)

$(QEMU)/.unpacked:
	$(call unpack,qemu-user)

$(WINE)/.unpacked:
	$(call unpack,wine64 libwine libz-mingw-w64)

# Nothing counts as installed there, so the C library comes too.
$(ARM)/.unpacked: APT_FLAGS = -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::status=/dev/null
$(ARM)/.unpacked:
	$(call unpack,python3.11 libstdc++6)

# Installs another platform's wheels, for numgemm and its tests, into a folder.
define install_wheels
$(RUN) -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
	print(*p['dependencies'], *p['optional-dependencies']['test'], sep='\n')" > $(@D)/requirements.txt
$(RUN) -m $(INSTALL) --upgrade --only-binary=:all: --requirement $(@D)/requirements.txt --target $(@D)/$1 $2
endef

# Emulated, Python would be slow to compile its modules. Bytecode is the same on any processor.
$(ARM)/.has-test: $(ARM)/.unpacked $(VENV)/.has-numgemm
	$(call install_wheels,usr/lib/python3/dist-packages,--python-version 3.11 $(patsubst %,--platform manylinux%_aarch64,2014 _2_27 _2_28 _2_34))
	-$(RUN) -m compileall -qq -j 0 -x /tests/ $(ARM)/usr/lib/python3 $(ARM)/usr/lib/python3.11
	touch $@

# Python's WMI module does not work under Wine 8.
$(WINDOWS)/python.exe:
	micromamba create --yes --quiet --prefix $(abspath $(WINDOWS)) --platform win-64 --channel conda-forge python=3.12
	rm $(WINDOWS)/DLLs/_wmi.pyd

# pip reads markers for this platform, and so misses colorama.
$(WINDOWS)/.has-test: $(WINDOWS)/python.exe $(VENV)/.has-numgemm
	$(call install_wheels,Lib/site-packages,--python-version 3.12 --platform win_amd64 colorama)
	touch $@

# Debian's script looks for the server in /usr, and its zlib is a package apart. Wine 8's C library lacks functions that NumPy calls.
$(WINDOWS)/.booted: SYSTEM32 = $(WINDOWS)/wine/drive_c/windows/system32
$(WINDOWS)/.booted: $(WINE)/.unpacked $(WINDOWS)/python.exe
	ln -sf wineserver64 $(WINE)/usr/lib/wine/wineserver
	mkdir -p $(SYSTEM32)
	cp $(WINE)/usr/x86_64-w64-mingw32/lib/zlib1.dll $(SYSTEM32)
	$(WITH_WINE) $(WINE)/usr/lib/wine/wine64 wineboot --init
	$(WITH_WINE) $(WINE)/usr/lib/wine/wineserver --wait
	cp $(WINDOWS)/ucrtbase.dll $(SYSTEM32)
	touch $@
