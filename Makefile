PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(shell command -v python$(PYTHON_VERSION) || echo python3)
CHECK_PYTHON := -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(PYTHON_VERSION)".split("."))) and \
	"ad_companion needs Python $(PYTHON_VERSION) or later. Name one as in: make PYTHON=/path/to/python")'
VENV := .venv/.python-$(PYTHON_VERSION)
BIN := .venv/bin
REPRODUCE_PAPER := $(BIN)/ad-companion reproduce --profile paper --out figures/paper_profile
# Jupyter searches JUPYTER_PATH first, so a user's own python3 kernelspec cannot shadow the one in .venv.
export JUPYTER_PATH := $(CURDIR)/.venv/share/jupyter$(if $(JUPYTER_PATH),:$(JUPYTER_PATH))
# Test workers get one thread each, and a cache that nothing else has written to.
ISOLATED = scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 TQDM_DISABLE=1 AD_COMPANION_CACHE="$$scratch/cache"

.PHONY: reproduce figures paper-figures bench lab site export outputs lint drift notebooks pytest smoke test test-all
.NOTPARALLEL:

reproduce: .venv/.run  ## every paper at the quick profile
	$(BIN)/ad-companion reproduce --profile quick

figures: .venv/.run  ## the standard profile, into figures/
	$(BIN)/ad-companion reproduce --profile standard --out figures
	rm -rf figures/*/*/notebooks figures/*/*/.run.lock

paper-figures: .venv/.run  ## some tables of each paper at the published effort; the networks need a GPU
	$(REPRODUCE_PAPER) sads_fads --only table_05
	$(REPRODUCE_PAPER) nstnet --dataset ks003 --only 7_sensitivity 8_drift 9_fusion
	$(REPRODUCE_PAPER) latad --dataset batadal --only 2_detection
	$(REPRODUCE_PAPER) dtsmixnet --dataset batadal --only 2_comparison
	rm -rf figures/paper_profile/*/*/notebooks figures/paper_profile/*/*/.run.lock

bench: .venv/.dev .venv/peers  ## every feature beside its peers; CASES chooses some
	PYTHONPATH=.venv/peers $(BIN)/ad-companion bench $(CASES)

lab: .venv/.lab
	$(BIN)/jupyter lab nbs/index.ipynb

site: .venv/.dev  ## the website, into runs/site/_site
	@command -v quarto >/dev/null || { echo "make site needs Quarto: conda install -c conda-forge quarto"; exit 1; }
	$(BIN)/python -c 'from ad_companion.app.website import write_site_sources; write_site_sources("runs/site")'
	quarto render runs/site

export: .venv/.dev  ## notebooks -> package
	$(BIN)/ruff format -q nbs tests
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

outputs: .venv/.dev  ## rerun the notebooks named in NBS and store their outputs
	TQDM_DISABLE=1 $(BIN)/jupyter execute --inplace $(NBS)
	$(BIN)/nbdev-clean

lint: .venv/.dev
	$(BIN)/ruff check nbs tests
	$(BIN)/ruff format --check nbs tests
	$(BIN)/ruff check --isolated --select F821 ad_companion
	$(BIN)/mypy
	$(BIN)/lint-imports

drift: .venv/.dev  ## the package must be exactly what the notebooks export into an empty directory
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && cp -R nbs pyproject.toml "$$scratch" && \
	(cd "$$scratch" && "$(CURDIR)/$(BIN)/nbdev-export") && diff -r -x __pycache__ ad_companion "$$scratch/ad_companion"

notebooks: .venv/.dev  ## pytest runs the Triton notebook, where Triton is installed
	$(ISOLATED) $(BIN)/nbdev-test --skip-file-glob '*_triton_*'

pytest: .venv/.dev
	$(ISOLATED) $(BIN)/pytest -q -n auto --dist worksteal

smoke: .venv/.dev
	$(ISOLATED) $(BIN)/ad-companion reproduce --profile smoke --out "$$scratch/smoke"

test: lint drift notebooks smoke pytest

test-all: .venv/.teach test reproduce
	$(ISOLATED) $(BIN)/pytest -q -m slow -n auto --dist loadfile
	$(BIN)/ad-companion stale figures
	$(BIN)/ad-companion stale figures/paper_profile

# A .venv that an older Python made is rebuilt, but only once a suitable Python has been found.
$(VENV):
	@$(PYTHON) $(CHECK_PYTHON)
	@$(BIN)/python $(CHECK_PYTHON) 2>/dev/null || $(PYTHON) -m venv --clear .venv
	touch $@

# These two ask for older releases of numpy and torch than ours, but the parts that race run without them.
.venv/peers: $(VENV)
	rm -rf $@
	$(BIN)/pip install -q --no-deps --target $@ TSB-AD==1.5 deepod==0.4.1

.venv/.run: pyproject.toml constraints.txt $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.%: pyproject.toml constraints.txt $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e '.[$*]'
	touch $@ .venv/.run
