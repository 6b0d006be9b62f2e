PYTHON ?= python3
# Run outside the clone, where pyenv would refuse to start any Python if it lacks the one in .python-version.
INSTALL := cd .. && $(PYTHON) "$(CURDIR)/tools/install.py"
BIN := .venv/bin
INSTALLED := .venv/installed
DEV_TOOLS := .venv/dev-tools
# nerfstudio's exporter imports open3d, which links these, and ns-render needs ffmpeg.
LIBRARIES := libusb-1.0-0 libgl1 libegl1 libgomp1 libx11-6 libudev1 libidn2-0
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL := $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq -y --no-install-recommends

ROOMS := outputs/rooms
STAMP := $(shell date +%Y-%m-%d_%H%M%S)
RUN := outputs/demo/mac-splat-lite/$(STAMP)
# scikit-image, which nerfstudio installs, ships a real pair here.
SAMPLES = $(shell $(BIN)/python -c 'import skimage.data; print(*skimage.data.__path__)')
RESULT := outputs/motorcycle

WEIGHTS := outputs/weights
HEAD_STEPS := 200

.PHONY: setup system browser resolve demo test lint bench check-gpu weights

setup: system $(INSTALLED)

# Without apt, `mac-splat doctor` names what is missing.
system:
	@if command -v apt-get >/dev/null && ! { dpkg -s $(LIBRARIES) && command -v ffmpeg; } >/dev/null 2>&1; then \
		echo "Installing $(LIBRARIES) ffmpeg" && $(APT_INSTALL) $(LIBRARIES) ffmpeg; \
	fi

browser: system
	@command -v chromium || command -v chromium-browser || command -v google-chrome || { \
		echo "Installing chromium, in which the viewer is tested" && $(APT_INSTALL) chromium fonts-liberation; }

$(INSTALLED): pyproject.toml .python-version
	$(INSTALL)
	touch $@

$(DEV_TOOLS): $(INSTALLED)
	$(INSTALL) --dev
	touch $@

resolve: $(INSTALLED)
	UV=.uv/bin/uv tools/resolve.sh

$(ROOMS): | $(INSTALLED)
	$(BIN)/mac-splat rooms --output $@

# On the CPU, because a GPU would first have to build gsplat, which takes longer than the demo.
demo: export CUDA_VISIBLE_DEVICES :=
demo: setup $(ROOMS)
	$(BIN)/mac-splat reconstruct "$(SAMPLES)/motorcycle_left.png" "$(SAMPLES)/motorcycle_right.png" \
		--output $(RESULT) --export html --overwrite
	$(BIN)/ns-train mac-splat-lite --data $(ROOMS) --experiment-name demo --timestamp $(STAMP) \
		--max-num-iterations 60 --pipeline.model.network.image-size 128 --pipeline.datamanager.eval-samples-per-scene 2
	$(BIN)/ns-eval --load-config $(RUN)/config.yml --output-path $(RUN)/metrics.json --render-output-path $(RUN)/pictures
	$(BIN)/ns-export gaussian-splat --load-config $(RUN)/config.yml --output-dir $(RUN)
	@echo
	@echo "From two real photos, with no cameras:"
	@echo "Picture: $(RESULT)/preview.jpg (a new view, and its depth)"
	@echo "In 3D:   $(RESULT)/splat.html (open it in a browser, or send it)"
	@echo "View it: $(BIN)/mac-splat view $(RESULT)"
	@echo
	@echo "From training on generated rooms:"
	@echo "Picture: $(RUN)/pictures/eval_img_0001.png (the two photos, the new view, and the true one)"
	@echo "Splat:   $(RUN)/splat.ply"
	@echo "Scores:  $(RUN)/metrics.json"
	@echo "View it: $(BIN)/ns-viewer --load-config $(RUN)/config.yml"

# Most tests are small, so two processes of one thread beat one of two.
test: browser $(DEV_TOOLS)
	OMP_NUM_THREADS=1 MACSPLAT_CURRENT_TIMM=$(abspath .venv/current-timm) $(BIN)/pytest -n 2 --dist loadfile

lint: $(DEV_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

bench: $(DEV_TOOLS)
	$(BIN)/python -m benchmarks $(ROWS)

# gsplat's build takes most of the time, and doctor starts it. Whatever fails, the rest still runs.
check-gpu: system $(DEV_TOOLS)
	@$(BIN)/python -c 'import torch; raise SystemExit(None if torch.cuda.is_available() else "PyTorch finds no CUDA GPU.")'
	status=0; for check in "mac-splat doctor" "pytest -m gpu -n 4" "python -m benchmarks"; do \
		$(BIN)/$$check || status=1; \
	done; exit $$status

# Trains a new mender, and then the shipped head further. PHOTOS is a folder of captures; see docs/weights.md.
weights: $(INSTALLED)
	@test -d "$(PHOTOS)" || { echo "Name a folder of captures: make weights PHOTOS=FOLDER"; exit 1; }
	$(BIN)/mac-splat rooms --varied --count 250 --output $(WEIGHTS)/places
	$(BIN)/mac-splat train-mender --data $(WEIGHTS)/places --output $(WEIGHTS)/mended.safetensors
	$(BIN)/mac-splat rooms --varied --count 20 --seed 1 --output $(WEIGHTS)/scenes
	for capture in "$$(realpath "$(PHOTOS)")"/*/; do \
		ln -s "$$capture" $(WEIGHTS)/scenes/data/ && basename "$$capture" >> $(WEIGHTS)/scenes/splits/nvs_sem_train.txt; \
	done
	$(BIN)/ns-train mac-splat-lite --data $(WEIGHTS)/scenes --output-dir $(WEIGHTS)/runs --timestamp head --vis tensorboard \
		--steps-per-eval-image 0 --steps-per-eval-all-images 0 --max-num-iterations $(HEAD_STEPS) \
		--optimizers.network.optimizer.lr 5e-4 --pipeline.model.network.weights $(WEIGHTS)/mended.safetensors
	$(BIN)/mac-splat export-weights --load-config $(WEIGHTS)/runs/*/*/head/config.yml --output $(WEIGHTS)/lite.safetensors
