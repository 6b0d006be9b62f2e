// Starting up, and the buttons that every copy of the page has.

function button(text, title, onclick) {
  const made = Object.assign(document.createElement("button"), { textContent: text, title, onclick });
  made.setAttribute("aria-label", title);
  return made;
}

function fail(error) {
  $("notice").textContent = error.message;
  $("progress").hidden = true;
  document.body.dataset.state = "failed";
}

function tell(message) {
  $("hint").textContent = message;
  $("hint").hidden = false;
}

/** The buttons for the start view, each photo's viewpoint, and the photo itself. */
function followViewpoints(stage) {
  const { viewpoints } = scene, flip = $("flip");
  let current = 0, loaded = null, wanted = null;
  const buttons = viewpoints.map(({ photo }, index) => (
    button(index + 1, photo ?? `Viewpoint ${index + 1}`, () => visit(index, isFlipped()))
  ));
  const isFlipped = () => flip.getAttribute("aria-pressed") === "true";

  function mark(index, showsPhoto) {
    buttons.forEach((each, other) => each.setAttribute("aria-pressed", other === index));
    flip.setAttribute("aria-pressed", showsPhoto);
    wanted = showsPhoto ? index : null;
  }

  function visit(index, withPhoto) {
    const viewpoint = viewpoints[(current = index)], showsPhoto = withPhoto && Boolean(viewpoint.photo);
    const view = (viewpoint.view ??= photoView(viewpoint, stage.points));
    const onArrival = () => showsPhoto && showPhoto(index).catch((error) => {
      mark(index, false);
      tell(error.message);
    });
    const isThere = stage.view === view || (index === 0 && stage.view === stage.start);
    if (isThere) stage.look(view);
    else stage.glideTo(view, onArrival);
    mark(index, showsPhoto);
    if (isThere) onArrival();
    flip.disabled = !viewpoint.photo;
    buttons[index].scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  async function showPhoto(index) {
    if (loaded !== index) {
      const bitmap = await stage.waitFor(loadPhoto(index));
      if (wanted !== index) return;
      stage.renderer.setPhoto(bitmap);
      loaded = index;
    }
    stage.optics = viewpoints[index].optics;
    stage.redraw();
  }

  $("viewpoints").append(...buttons);
  $("home").onclick = () => (viewpoints.length ? visit(0, false) : stage.glideTo(stage.start));
  flip.onclick = () => visit(current, !isFlipped());
  flip.hidden = !viewpoints.some(({ photo }) => photo);
  mark(0, false);
  stage.addEventListener("move", () => mark(null, false));
  const beside = (step) => buttons.at((current + step) % buttons.length);
  addEventListener("keydown", (event) => {
    const keys = { r: $("home"), f: $("home"), p: !flip.hidden && flip, ",": beside(-1), ".": beside(1) };
    const pressed = keys[event.key.toLowerCase()];
    if (pressed && isShortcut(event)) pressed.click();
  });
}

async function main() {
  const canvas = $("picture"), renderer = new Renderer(canvas);
  canvas.addEventListener("webglcontextlost", () => fail(new Error("The browser took the GPU away. Reload the page.")));
  const stage = new Stage(canvas, renderer, await loadSplat(renderer, (share) => ($("progress").value = share)));
  followPointers(stage);
  followKeys(stage);
  followViewpoints(stage);
  if (scene.isServed) startEditing(stage);

  $("open-help").onclick = () => $("help").showModal();
  $("help").onclick = () => $("help").close();
  $("fullscreen").hidden = !document.fullscreenEnabled;
  $("fullscreen").onclick = () => (
    document.fullscreenElement ? document.exitFullscreen() : document.documentElement.requestFullscreen()
  );
  const isTouched = matchMedia("(pointer: coarse)").matches;
  tell(isTouched ? "Drag to orbit · Pinch to zoom" : "Drag to orbit · Right-drag to pan · Scroll to zoom");
  stage.addEventListener("move", () => ($("hint").hidden = true));
  stage.addEventListener("draw", () => {
    if (stage.canvas.dataset.sortMilliseconds && document.body.dataset.state === "loading") {
      document.body.dataset.state = "ready";
    }
  });
}

main().catch(fail);
