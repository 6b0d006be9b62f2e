"""The network and its objective, as the kind of model that nerfstudio's viewer and splat exporter accept."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Float
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.data.scene_box import OrientedBox
from nerfstudio.model_components import renderers
from nerfstudio.models.base_model import ModelConfig
from nerfstudio.models.splatfacto import SplatfactoModel
from torch import Tensor, nn
from tyro.conf import Suppress

from macsplat_ns.errors import exit_on_input_error
from macsplat_ns.geometry.gaussians import colour_from_sh, concatenate
from macsplat_ns.geometry.views import Sample
from macsplat_ns.network.prediction import Prediction
from macsplat_ns.network.settings import NetworkSettings
from macsplat_ns.objective.settings import ObjectiveSettings
from macsplat_ns.objective.total import Losses, Objective
from macsplat_ns.plugin.panoramas import render_through
from macsplat_ns.plugin.preview import Preview, Previews
from macsplat_ns.plugin.viewing import as_outputs

PARAMETER_GROUP = "network"


@dataclass
class MacSplatModelConfig(ModelConfig):
    """The network and its losses."""

    _target: type = field(default_factory=lambda: MacSplatModel)
    network: NetworkSettings = field(default_factory=NetworkSettings)
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)

    # Inherited options about rays, hidden from --help.
    enable_collider: Suppress[bool] = False
    collider_params: Suppress[Any] = None
    loss_coefficients: Suppress[Any] = None
    eval_num_rays_per_chunk: Suppress[int] = 4096
    prompt: Suppress[str | None] = None

    @property
    def sh_degree(self) -> int:
        return self.network.sh_degree


class MacSplatModel(SplatfactoModel):
    """Where splatfacto has one scene's Gaussians as parameters, this has those predicted for the previewed pair."""

    config: MacSplatModelConfig

    def populate_modules(self) -> None:
        from macsplat_ns.network.building import build_network  # every nerfstudio command imports this module

        self.network = build_network(self.config.network)
        self._objective: Objective | None = None
        self._predicted: tuple[Preview, Prediction] | None = None
        self.previews: Previews = self.kwargs["previews"]
        self.shown_views: tuple[int, ...] = (0, 1)
        self.background_color: Tensor | None = None
        self.crop_box: OrientedBox | None = None

    def objective(self) -> Objective:
        """Built on first use, so that viewing and exporting need no LPIPS weights."""
        if self._objective is None:
            self._objective = Objective(self.config.objective).to(self.device)
        return self._objective

    def forward(self, sample: Sample) -> Losses:
        self.forget_prediction()
        return self.objective()(self.network, sample.to(self.device))

    def get_param_groups(self) -> dict[str, list[nn.Parameter]]:
        return {PARAMETER_GROUP: list(self.network.trained_parameters().values())}

    def get_training_callbacks(self, training_callback_attributes: Any) -> list:
        return []

    def forget_prediction(self) -> None:
        self._predicted = None

    @torch.no_grad()
    def preview_prediction(self) -> Prediction:
        preview, predicted = self.previews.current, self._predicted
        if predicted is None or predicted[0] is not preview:
            sample = preview.sample.to(self.device)
            # One assignment, because the viewer interrupts renders by raising at any line.
            self._predicted = predicted = preview, self.network(sample.context, sample.trust_metres)
        return predicted[1]

    @exit_on_input_error()
    @torch.no_grad()
    def get_outputs(self, camera: Cameras) -> dict[str, Tensor]:
        prediction = self.preview_prediction()
        shown = concatenate([prediction.gaussians[index] for index in self.shown_views])
        if len(self.shown_views) == len(prediction.gaussians):
            shown = prediction.gaussians_ref()
        if self.crop_box is not None:
            shown = shown[self.crop_box.within(prediction.ref_from_world.inverse().points(shown.means)).flatten()]
        choices = renderers.BACKGROUND_COLOR_OVERRIDE, self.background_color, prediction.background
        background = next(colour for colour in choices if colour is not None).to(prediction.background)
        prediction = replace(prediction, background=background)
        rendering = render_through(camera, lambda pinhole: prediction.render(pinhole.to(self.device), shown))
        return as_outputs(rendering) | {"background": background.expand_as(rendering.colour)}

    def get_rgba_image(self, outputs: dict[str, Tensor], output_name: str = "rgb") -> Float[Tensor, "height width 4"]:
        alpha = outputs["accumulation"]
        foreground = (outputs["rgb"] - (1 - alpha) * outputs["background"]) / alpha.clamp_min(1e-6)
        return torch.cat([foreground.clamp(0, 1), alpha], -1)

    @property
    def gauss_params(self) -> dict[str, Tensor]:
        """The previewed pair's Gaussians in the data's world frame, as splatfacto stores them."""
        gaussians = self.preview_prediction().gaussians_world()
        return {
            "means": gaussians.means,
            "scales": gaussians.scales.log(),
            "quats": gaussians.quats,
            "opacities": gaussians.opacities.logit(1e-6)[:, None],
            "features_dc": gaussians.sh[:, 0],
            "features_rest": gaussians.sh[:, 1:],
        }

    # At degree 0 splatfacto would read `features_dc` as colour logits.

    @property
    def shs_0(self) -> Float[Tensor, "count 3"]:
        return self.features_dc

    @property
    def colors(self) -> Float[Tensor, "count 3"]:
        return colour_from_sh(self.features_dc)
