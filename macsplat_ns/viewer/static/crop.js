// The crop box. It stands level, and has a slider and a handle for each face.

const FAINT = 0.06; // the opacity of what is cut away, while the box is being set
const KNEE = 0.25; // in half sides of the first box: beyond this, a slider's steps grow with the distance

class CropTool {
  constructor(stage) {
    this.stage = stage;
    this.sliders = [...$("faces").querySelectorAll("input")]; // low and high, along each axis
    this.handles = [...$("outline").querySelectorAll("circle")];
    this.sliders.forEach((slider, face) => (slider.oninput = () => this.setFace(face, this.offsetAt(slider.value))));
    this.handles.forEach((handle, face) => this.followHandle(handle, face));
    $("turn").oninput = $("cropping").onchange = () => this.apply();
    $("recentre").onclick = () => this.reset();
    $("save-crop").onclick = (event) => save("crop", this.describe(), event.target);
    stage.addEventListener("draw", () => this.drawOutline());
  }

  show(isOpen) {
    this.isOpen = isOpen;
    if (this.faces) this.apply();
    else if (isOpen) this.reset();
  }

  /** A cube that fits the window, about the point that the user orbits. */
  reset() {
    const { target, yaw, distance } = this.stage.view, { size, focal } = this.stage.camera;
    const slope = (0.8 * Math.min(...size)) / 2 / focal;
    Object.assign(this, { origin: target, yaw, unit: (distance * slope) / (1 + slope) });
    const reach = this.stage.points.reduce((far, point) => Math.max(far, Math.hypot(...subtract(point, target))), 0);
    this.stretch = Math.asinh(Math.max((1.5 * reach) / this.unit, 2) / KNEE);
    this.faces = [-1, 1, -1, 1, -1, 1].map((side) => side * this.unit);
    $("turn").value = 0;
    $("cropping").checked = true;
    this.apply();
  }

  /** Sliders are fine near the subject, and still reach a far backdrop. */
  offsetAt(value) {
    return KNEE * this.unit * Math.sinh(value * this.stretch);
  }

  setFace(face, offset) {
    const opposite = this.faces[face ^ 1], gap = this.unit / 50;
    this.faces[face] = face & 1 ? Math.max(offset, opposite + gap) : Math.min(offset, opposite - gap);
    $("cropping").checked = true;
    this.apply();
  }

  apply() {
    const valueAt = (offset) => Math.asinh(offset / (KNEE * this.unit)) / this.stretch;
    this.sliders.forEach((slider, face) => (slider.value = valueAt(this.faces[face])));
    const axes = axesOf({ yaw: this.yaw + ($("turn").value * Math.PI) / 180 });
    const [low, high] = [0, 1].map((end) => this.faces.filter((_, face) => face % 2 === end));
    const centre = add(this.origin, outOfFrame(axes, times(add(low, high), 0.5)));
    const box = { axes, centre, sides: subtract(high, low), opacityOutside: this.isOpen ? FAINT : 0 };
    this.stage.box = $("cropping").checked ? box : null;
    $("open-crop").classList.toggle("on", $("cropping").checked);
    $("save-crop").disabled = !this.stage.box;
    this.stage.redraw();
  }

  /** In the words of nerfstudio's camera paths. */
  describe() {
    if (!this.stage.box) return null;
    const { axes: [x, y, z], centre, sides } = this.stage.box, level = Math.hypot(x[0], x[1]);
    const [roll, yaw] = level > 1e-7 ? [Math.atan2(y[2], z[2]), Math.atan2(x[1], x[0])] : [Math.atan2(-z[1], y[1]), 0];
    const [r, g, b] = this.stage.background.map((value) => Math.round(255 * clamp(value, 0, 1)));
    const angles = [roll, Math.atan2(-x[2], level), yaw];
    return { crop_center: centre, crop_scale: sides, crop_rot: angles, crop_bg_color: { r, g, b } };
  }

  /** A point given in half sides from the box's centre, in the camera's frame. */
  seen(shares, camera) {
    const { axes, centre, sides } = this.stage.box;
    const point = add(centre, outOfFrame(axes, shares.map((share, axis) => (share * sides[axis]) / 2)));
    return intoFrame(camera.axes, subtract(point, camera.position));
  }

  faceCentre(face, camera) {
    return this.seen([0, 1, 2].map((axis) => (axis === face >> 1 ? 2 * (face & 1) - 1 : 0)), camera);
  }

  followHandle(handle, face) {
    handle.onpointerdown = (event) => handle.setPointerCapture(event.pointerId);
    handle.onpointermove = (event) => {
      if (!handle.hasPointerCapture(event.pointerId)) return;
      const camera = this.stage.screenCamera, centre = this.faceCentre(face, camera);
      const nudge = times(intoFrame(camera.axes, this.stage.box.axes[face >> 1]), 1e-3 * centre[2]);
      const from = pixelOf(centre, camera), along = times(subtract(pixelOf(add(centre, nudge), camera), from), 1e3);
      // A face that looks at the camera hardly moves on screen, and would shoot away.
      const steps = dot(subtract(pointOf(event), from), along) / (dot(along, along) + (0.2 * camera.focal) ** 2);
      this.setFace(face, this.faces[face] + centre[2] * clamp(steps, -0.2, 0.2));
    };
  }

  drawOutline() {
    const isShown = Boolean(this.isOpen && this.stage.box);
    $("outline").toggleAttribute("hidden", !isShown);
    if (!isShown) return;
    const camera = this.stage.screenCamera, near = this.stage.view.distance / 100;
    const corner = (bits) => this.seen([1, 2, 4].map((bit) => (bits & bit ? 1 : -1)), camera);
    let lines = "";
    for (let bits = 0; bits < 8; bits++) {
      for (const bit of [1, 2, 4].filter((bit) => bits & bit)) {
        const [back, front] = [corner(bits), corner(bits ^ bit)].sort((a, b) => a[2] - b[2]);
        if (front[2] <= near) continue;
        const share = back[2] < near ? (front[2] - near) / (front[2] - back[2]) : 1;
        lines += `M${pixelOf(front, camera)}L${pixelOf(add(front, times(subtract(back, front), share)), camera)}`;
      }
    }
    $("edges").setAttribute("d", lines);
    this.handles.forEach((handle, face) => {
      const centre = this.faceCentre(face, camera), [x, y] = centre[2] > near ? pixelOf(centre, camera) : [-99, -99];
      handle.setAttribute("transform", `translate(${x} ${y})`);
    });
  }
}

const pixelOf = ([x, y, z], { focal, middle }) => add(middle, times([x, y], focal / z));
