"""With the plugin installed, nerfstudio reopens what its own trainer wrote."""

import os
import pickle
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from nerfstudio.configs.method_configs import all_methods
from nerfstudio.engine.optimizers import Optimizers
from nerfstudio.engine.trainer import Trainer
from nerfstudio.utils.eval_utils import eval_load_checkpoint


def reopen(folder):
    eval_load_checkpoint(SimpleNamespace(load_dir=folder, load_step=None), pipeline := Mock())
    return pipeline.load_pipeline.call_args.args[0]


@pytest.mark.parametrize("method", ["splatfacto", "nerfacto"])
def test_a_stock_run_reopens(method, tmp_path):
    """With the method's own optimisers and schedulers. Its model needs a GPU, so one tensor stands in."""
    config, model = all_methods[method], torch.nn.ParameterDict({"means": torch.rand(3)})
    optimisers = Optimizers(config.optimizers, {name: [model["means"]] for name in config.optimizers})
    model["means"].sum().backward()
    optimisers.optimizer_step_all()
    optimisers.scheduler_step_all(0)
    scaler = torch.amp.GradScaler(enabled=False)
    trainer = SimpleNamespace(
        config=config, checkpoint_dir=tmp_path, pipeline=model, optimizers=optimisers, grad_scaler=scaler
    )
    Trainer.save_checkpoint(trainer, 0)
    assert b"numpy" in next(tmp_path.iterdir()).read_bytes()
    assert torch.equal(reopen(tmp_path)["means"], model["means"])


def test_a_stock_checkpoint_still_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"step": 0, "pipeline": {}, "rate": np.float64(1), "trap": Trap()}, tmp_path / "step-000000000.ckpt")
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        reopen(tmp_path)
    assert not (tmp_path / "sprung").exists()
