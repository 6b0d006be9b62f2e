"""The two methods that `ns-train` offers. Every nerfstudio command imports this, so it must load quickly."""

from typing import Any, cast

import numpy as np
import torch
from nerfstudio.configs.base_config import MachineConfig, ViewerConfig
from nerfstudio.plugins.types import MethodSpecification

from macsplat_ns.devices import usual_device_type
from macsplat_ns.evaluation.study.jobs import Flags, flattened, parse_flags
from macsplat_ns.network.settings import METHODS, Method
from macsplat_ns.objective.settings import OBJECTIVES
from macsplat_ns.plugin.datamanager import PairDataManagerConfig
from macsplat_ns.plugin.model import PARAMETER_GROUP, MacSplatModelConfig
from macsplat_ns.plugin.optimiser import AdamWConfig, ScheduleConfig
from macsplat_ns.plugin.pipeline import MacSplatPipelineConfig
from macsplat_ns.plugin.trainer import MacSplatTrainerConfig
from macsplat_ns.plugin.viewing import LOOPBACK


def allow_numpy_learning_rates() -> None:
    """Let nerfstudio reopen the runs of its own methods, such as splatfacto started from a reconstruction.

    Its schedulers leave NumPy floats in checkpoints, which `torch.load` refuses by default. This admits those floats
    alone. Loading stays `weights_only`, so a checkpoint still cannot run code.
    """
    rebuild_scalar = cast(Any, np.float64().__reduce__()[0])
    names = "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"  # as NumPy 1 and NumPy 2 write it
    torch.serialization.add_safe_globals(
        [*((rebuild_scalar, name) for name in names), np.dtype, np.dtypes.Float64DType]
    )


allow_numpy_learning_rates()


def specify(
    method: Method,
    description: str,
    steps: int,
    steps_per_report: int,
    data: PairDataManagerConfig,
    optimiser: AdamWConfig,
    schedule: ScheduleConfig,
) -> MethodSpecification:
    config = MacSplatTrainerConfig(
        method_name=method,
        max_num_iterations=steps,
        steps_per_save=steps_per_report,
        steps_per_eval_batch=0,
        steps_per_eval_image=steps_per_report // 5,
        steps_per_eval_all_images=steps_per_report,
        machine=MachineConfig(device_type=usual_device_type()),
        pipeline=MacSplatPipelineConfig(
            datamanager=data, model=MacSplatModelConfig(network=METHODS[method], objective=OBJECTIVES[method])
        ),
        optimizers={PARAMETER_GROUP: {"optimizer": optimiser, "scheduler": schedule}},
        viewer=ViewerConfig(websocket_host=LOOPBACK, quit_on_train_completion=True),
        vis="viewer+tensorboard",
    )
    return MethodSpecification(config, description)


mac_splat = specify(
    "mac-splat",
    "MAC-Splat: Gaussians from two photos in one pass, with MASt3R and DINOv3. For a GPU.",
    steps=50_000,
    steps_per_report=1000,
    data=PairDataManagerConfig(),
    optimiser=AdamWConfig(),
    schedule=ScheduleConfig(),
)

mac_splat_lite = specify(
    "mac-splat-lite",
    "MAC-Splat on a small stereo backbone. It trains on a laptop, and needs no non-commercial weights.",
    steps=800,
    steps_per_report=250,
    data=PairDataManagerConfig(
        pairs_per_step=1, overlap=0.5, targets_per_pair=1, targets_between=True, eval_samples_while_training=8
    ),
    optimiser=AdamWConfig(lr=1.5e-3, max_norm=0.01),
    schedule=ScheduleConfig(shape="cosine"),
)


def training_settings(method: Method, flags: Flags) -> dict[str, Any]:
    """Every setting that `ns-train` would make of these flags, by its flag's name. Nothing is run."""
    default = {"mac-splat": mac_splat, "mac-splat-lite": mac_splat_lite}[method].config
    config = parse_flags(default, flags, "ns-train", known=dict(flattened(default)).keys())
    from macsplat_ns.network.building import find_builder

    model = cast(MacSplatTrainerConfig, config).pipeline.model
    find_builder(model.network.backbone)
    model.network.check()
    model.objective.check()
    return dict(flattened(config))
