// A camera path through the views that the user picks. The preview and the saved file come from the same frames.

const FRAMES_PER_SECOND = 30;
const SECONDS_PER_LEG = 3;

class PathTool {
  views = [];
  // A change of Field, in degrees. It applies to all views when the path is next used, unless a view is added first.
  pendingFieldOfView = null;

  constructor(stage, cropTool) {
    Object.assign(this, { stage, cropTool });
    $("add-view").onclick = () => {
      this.pendingFieldOfView = null;
      this.setViews([...this.views, stage.view]);
    };
    $("play").onclick = () => (this.isPlaying ? stage.animate(null) : this.play());
    $("timeline").oninput = () => stage.look(this.viewAt(Number($("timeline").value)));
    $("loop").onchange = () => this.setViews(this.views);
    $("seconds").onchange = () => {
      this.hasOwnLength = true;
      this.setViews(this.views);
    };
    $("video-size").onchange = () => this.show(true);
    $("field").oninput = () => {
      this.pendingFieldOfView = $("field").valueAsNumber;
      stage.look(this.applyFieldOfView(stage.view, this.pendingFieldOfView));
    };
    $("save-path").onclick = (event) => save("path", this.describe(), event.target);
    stage.addEventListener("move", () => this.setPlaying(false));
    stage.addEventListener("draw", () => {
      $("field").value = fieldOfView(stage.camera);
      $("degrees").textContent = `${$("field").value}°`;
    });
    this.setViews([]);
  }

  /** The picture has the video's very pixels, because the blur of small Gaussians depends on them. */
  show(isOpen) {
    this.stage.videoSize = isOpen ? $("video-size").value.split("x").map(Number) : null;
    if (this.isPlaying) this.stage.animate(null);
    this.stage.redraw();
  }

  get frameCount() {
    return Math.round($("seconds").value * FRAMES_PER_SECOND);
  }

  /** Return a copy of `view` whose vertical field of view in the video is `degrees`. */
  applyFieldOfView(view, degrees) {
    const { size, focal } = cameraOf(view, this.stage.videoSize);
    return { ...view, field: times(view.field, (Math.tan((degrees * Math.PI) / 360) * 2 * focal) / size[1]) };
  }

  /** Return the views, after applying a pending change of Field to them. */
  resolveViews() {
    if (this.pendingFieldOfView) {
      this.views = this.views.map((view) => this.applyFieldOfView(view, this.pendingFieldOfView));
      this.pendingFieldOfView = null;
    }
    return this.views;
  }

  viewAt(frame) {
    const isLoop = $("loop").checked;
    return viewAlong(this.resolveViews(), frame / (isLoop ? this.frameCount : this.frameCount - 1), isLoop);
  }

  setViews(views) {
    this.views = views;
    if (this.isPlaying) this.stage.animate(null);
    const seconds = $("seconds"), usual = SECONDS_PER_LEG * Math.max(views.length - !$("loop").checked, 1);
    seconds.value = clamp((this.hasOwnLength && seconds.valueAsNumber) || usual, seconds.min, seconds.max);
    $("timeline").max = this.frameCount - 1;
    for (const id of ["play", "timeline", "save-path"]) $(id).disabled = views.length < 2;
    $("views").replaceChildren(...views.map((_, index) => {
      const item = document.createElement("li");
      const remove = () => this.setViews(this.views.filter((_, other) => other !== index));
      item.append(
        button(index + 1, `Go to view ${index + 1}`, () => this.stage.glideTo(this.resolveViews()[index])),
        button("×", `Remove view ${index + 1}`, remove),
      );
      return item;
    }));
  }

  setPlaying(isPlaying) {
    this.isPlaying = isPlaying;
    $("play").textContent = isPlaying ? "Pause" : "Play";
  }

  play() {
    const last = this.frameCount - 1, first = Number($("timeline").value) % last;
    this.stage.animate((seconds) => {
      const passed = first + Math.floor(seconds * FRAMES_PER_SECOND), isLoop = $("loop").checked;
      const frame = isLoop ? passed % this.frameCount : Math.min(passed, last);
      $("timeline").value = frame;
      this.stage.view = this.viewAt(frame);
      if (!isLoop && frame === last) this.setPlaying(false);
      return this.isPlaying;
    });
    this.setPlaying(true);
  }

  /** As nerfstudio's viewer saves a path, in OpenGL's axes. */
  describe() {
    const { videoSize, background } = this.stage;
    const frames = Array.from({ length: this.frameCount }, (_, frame) => {
      const camera = cameraOf(this.viewAt(frame), videoSize), { axes: [right, down, forward], position } = camera;
      const rows = [0, 1, 2].flatMap((i) => [right[i], -down[i], -forward[i], position[i]]);
      return { camera_to_world: [...rows, 0, 0, 0, 1], fov: fieldOfView(camera) };
    });
    return {
      camera_type: "perspective",
      render_width: videoSize[0],
      render_height: videoSize[1],
      fps: FRAMES_PER_SECOND,
      seconds: frames.length / FRAMES_PER_SECOND,
      background,
      crop: this.cropTool.describe(),
      camera_path: frames,
    };
  }
}

/** From top to bottom, in degrees. */
const fieldOfView = ({ size, focal }) => (360 / Math.PI) * Math.atan(size[1] / 2 / focal);
