// Mouse, touch and keys. Every step is a share of the distance to the target, so the scene's units do not matter.

const ORBIT_PER_PIXEL = 0.005;
const ZOOM_RANGE = 1000; // each way from the start view
// For each second that a key is held. Letters go by their place on the keyboard, and signs by their meaning.
const HELD_KEYS = {
  ArrowLeft: (view, step) => orbited(view, [200 * step, 0]),
  ArrowRight: (view, step) => orbited(view, [-200 * step, 0]),
  ArrowUp: (view, step) => orbited(view, [0, 200 * step]),
  ArrowDown: (view, step) => orbited(view, [0, -200 * step]),
  KeyA: (view, step) => moved(view, [-step / 2, 0, 0]),
  KeyD: (view, step) => moved(view, [step / 2, 0, 0]),
  KeyE: (view, step) => moved(view, [0, -step / 2, 0]),
  KeyQ: (view, step) => moved(view, [0, step / 2, 0]),
  KeyS: (view, step) => moved(view, [0, 0, -step / 2]),
  KeyW: (view, step) => moved(view, [0, 0, step / 2]),
  "+": (view, step, start) => zoomed(view, Math.exp(-step), start),
  "=": (view, step, start) => zoomed(view, Math.exp(-step), start),
  "-": (view, step, start) => zoomed(view, Math.exp(step), start),
};

/** A photo's tilt fades as the user orbits away from it. */
function orbited(view, [x, y]) {
  const pitch = clamp(view.pitch - ORBIT_PER_PIXEL * y, -Math.PI / 2, Math.PI / 2);
  return { ...view, yaw: view.yaw + ORBIT_PER_PIXEL * x, pitch, roll: view.roll * Math.exp(-Math.hypot(x, y) / 150) };
}

function moved(view, shares) {
  return { ...view, target: add(view.target, outOfFrame(axesOf(view), times(shares, view.distance))) };
}

function zoomed(view, factor, start) {
  const distance = clamp(factor * view.distance, start.distance / ZOOM_RANGE, start.distance * ZOOM_RANGE);
  return { ...view, distance };
}

const pointOf = (event) => [event.clientX, event.clientY];
const isShortcut = (event) => !(event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select"));

function followPointers(stage) {
  const canvas = stage.canvas, pointers = new Map();
  const panned = (view, shift) => moved(view, [...times(shift, -1 / stage.screenCamera.focal), 0]);
  let lastTap = null;

  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, pointOf(event));
    if (!event.isPrimary || event.button) return;
    // Phones send no `dblclick`.
    const isDouble = event.timeStamp - lastTap?.timeStamp < 400
      && Math.hypot(...subtract(pointOf(event), pointOf(lastTap))) < 20;
    lastTap = isDouble ? null : event;
    if (isDouble) canvas.addEventListener("pointerup", (up) => {
      if (Math.hypot(...subtract(pointOf(up), pointOf(event))) < 5) stage.focusOn(pointOf(event));
    }, { once: true });
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
  canvas.onpointermove = (event) => {
    const before = pointers.get(event.pointerId), now = pointOf(event);
    if (!before || String(before) === String(now)) return;
    pointers.set(event.pointerId, now);
    const other = [...pointers.values()].find((point) => point !== now);
    if (other) {
      const [was, is] = [before, now].map((point) => Math.max(Math.hypot(...subtract(point, other)), 10));
      // What lies between the fingers stays there.
      const [from, to] = [before, now].map((point) => subtract(times(add(point, other), 0.5), stage.screenCamera.middle));
      stage.look(panned(zoomed(panned(stage.view, times(from, -1)), was / is, stage.start), to));
    } else {
      stage.look((event.buttons > 1 || event.shiftKey ? panned : orbited)(stage.view, subtract(now, before)));
    }
  };
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : event.ctrlKey ? 8 : 1); // Ctrl is a trackpad's pinch
    stage.look(zoomed(stage.view, Math.exp(clamp(pixels, -300, 300) / 800), stage.start));
  }, { passive: false });
}

function followKeys(stage) {
  const held = new Map();
  const apply = (step) => [...held.values()].reduce((view, move) => move(view, step, stage.start), stage.view);
  addEventListener("keydown", (event) => {
    const move = HELD_KEYS[event.key] ?? HELD_KEYS[event.code];
    if (!move || !isShortcut(event)) return;
    event.preventDefault();
    if (event.repeat) return;
    held.set(event.code, move);
    stage.look(apply(0.03)); // a tap may end before the next frame
    let before = 0;
    stage.animate((seconds) => {
      stage.view = apply(Math.min(seconds - before, 0.1));
      before = seconds;
      return held.size > 0;
    });
  });
  addEventListener("keyup", (event) => held.delete(event.code));
  addEventListener("blur", () => held.clear());
}
