"""The viewer's panel: choose a scene and a pair, see the photos and their matches, and show either view alone."""

import torch
from nerfstudio.viewer.viewer_elements import ViewerControl, ViewerElement
from PIL import Image
from viser import ClientHandle, GuiEvent, ViserServer
from viser._messages import GuiUpdateMessage

from macsplat_ns.data.sampling import Selection
from macsplat_ns.errors import InputError, exit_on_input_error
from macsplat_ns.evaluation.pictures import draw_matches
from macsplat_ns.formats.pictures import data_address
from macsplat_ns.objective.correspondence_filtering import filter_correspondences
from macsplat_ns.plugin.model import MacSplatModel
from macsplat_ns.plugin.viewing import BrowserScale, look_from, subject_distance
from macsplat_ns.reconstruction.flight import halfway

SHOWN_VIEWS = {"Both photos": (0, 1), "First photo": (0,), "Second photo": (1,)}
NAME_LETTERS = 7  # of each photo, which is what a dropdown has room for


class PairPanel(ViewerElement):
    """One element with several controls, because nerfstudio would put separate ones in alphabetical order."""

    def __init__(self, model: MacSplatModel, control: ViewerControl) -> None:
        super().__init__("Pair")
        self.model, self.previews, self.control = model, model.previews, control
        self.scale = BrowserScale()

    @exit_on_input_error()
    def install(self, viser_server: ViserServer) -> None:
        self._create_gui_handle(viser_server)
        # nerfstudio wraps the hook, so that it holds the training lock and is followed by a new render.
        self.cb_hook = lambda _: self.follow_controls()
        for dropdown in (self.scene, self.pair, self.shown):
            dropdown.on_update(self.on_choice)
        viser_server.on_client_connect(self.look_at_pair)
        self.show_pair()
        self.name_pair()

    def _create_gui_handle(self, viser_server: ViserServer) -> None:
        gui, current = viser_server.gui, self.previews.current
        self.status = gui.add_markdown("")
        self.scene = gui.add_dropdown(
            "Scene", self.previews.sampler.scene_names, current.scene, hint="Held-out scenes come first."
        )
        self.pair = gui.add_dropdown("Pair", [current.pair], hint="ns-render and ns-export use the pair chosen here.")
        self.shown = gui.add_dropdown("Gaussians of", list(SHOWN_VIEWS))
        self.photos = gui.add_markdown("")

    def on_choice(self, event: GuiEvent) -> None:
        if event.client is not None:  # and so not our own change
            self.status.content = "**Computing…**"  # before the hook, which may have to wait for a training step
            self.cb_hook(self)

    def follow_controls(self) -> None:
        self.model.shown_views = SHOWN_VIEWS[self.shown.value]
        current, choice = self.previews.current, (self.scene.value, self.pair_names.get(self.pair.value))
        try:
            if choice != (current.scene, current.pair):
                self.previews.choose(*choice)
                self.replace_scene()
            self.status.content = ""
        except InputError as error:
            self.status.content = as_text(str(error))
        self.name_pair()

    def replace_scene(self) -> None:
        self.show_pair()
        viewer = self.control.viewer
        for frustum in viewer.camera_handles.values():
            frustum.remove()
        viewer.init_scene(self.previews.current.dataset, viewer.train_btn_state)
        for client in viewer.viser_server.get_clients().values():
            self.look_at_pair(client)

    def name_pair(self) -> None:
        current = self.previews.current
        pairs = self.previews.pairs(current.scene)
        labels = {name: f"{number}: {short_name(pair)}" for number, (name, pair) in enumerate(pairs.items(), 1)}
        self.pair_names = {label: name for name, label in labels.items()}
        self.pair.options = list(self.pair_names)
        self.scene.value, self.pair.value = current.scene, labels[current.pair]
        # viser keeps only an element's latest update, so one must say everything, or a reloaded page has old options.
        update = GuiUpdateMessage(self.pair._impl.id, {"options": self.pair.options, "value": self.pair.value})
        self.pair._impl.gui_api._websock_interface.queue_message(update)

    @torch.no_grad()
    def show_pair(self) -> None:
        current, prediction = self.previews.current, self.model.preview_prediction()
        views = current.sample.to(self.model.device).context
        descriptors = self.model.network.describe(prediction.fused_geometry)
        matches = filter_correspondences(descriptors, views, self.model.config.objective.match_threshold)
        caption = f"{len(matches)} matches, {matches.rejected_share:.0%} rejected. Click to enlarge."
        self.photos.content = "\n\n".join([enlargeable(draw_matches(views, matches)), caption, as_text(current.pair)])

        # Rendering here also compiles the kernels, which the viewer's own render thread could interrupt.
        self.distance = subject_distance(prediction.render(views[0].camera))
        self.scale.fit(self.distance)

    def look_at_pair(self, client: ClientHandle) -> None:
        cameras = [view.camera for view in self.previews.current.sample.context]
        look_from(client, halfway(cameras, max(cameras[0].size)), self.distance)


def short_name(pair: Selection) -> str:
    """Each photo's name from about where they differ."""
    stems = [frame.image_path.stem for frame in pair.context]
    shared = next((index for index, (one, other) in enumerate(zip(*stems, strict=False)) if one != other), 0)
    start = max(min(shared - 2, max(map(len, stems)) - NAME_LETTERS), 0)
    return " + ".join(stem[start : start + NAME_LETTERS] for stem in stems)


def enlargeable(pair: Image.Image) -> str:
    """Markdown for two photos: one above the other in the narrow panel, and across the window after a click."""
    width, height = pair.width // 2, pair.height
    stacked = Image.new("RGB", (width, 2 * height))
    stacked.paste(pair)
    stacked.paste(pair, (-width, height))

    def button(picture: Image.Image, cursor: str) -> str:
        style = f'{{{{display: "block", width: "100%", padding: 0, border: 0, cursor: "{cursor}"}}}}'
        image = f'<img alt="The two photos and their matches" style={style} src="{data_address(picture)}"/>'
        return f'<button popovertarget="matches" style={style}>{image}</button>'

    large = f'<div id="matches" popover="auto" style={{{{width: "94vw", padding: 0}}}}>{button(pair, "zoom-out")}</div>'
    return f"<div>{button(stacked, 'zoom-in')}{large}</div>"


def as_text(message: str) -> str:
    """The panel's Markdown can run code, and messages hold file names."""
    return "".join(letter if letter.isalnum() or letter == " " else f"&#{ord(letter)};" for letter in message)
