// What is on screen. It draws only after a change, and the canvas is `aria-busy` until the picture is final.

const NEAR = 0.01; // gsplat's
const MAX_PIXEL_RATIO = 2;
const GLIDE_SECONDS = 0.6;

class Stage extends EventTarget {
  background = scene.background;
  box = null; // the crop: {axes, centre, sides, opacityOutside}
  optics = null; // of the photo, while that is shown in the splat's place
  videoSize = null; // the picture's size while a path is made, in place of the window's
  motion = null; // called before each frame with the seconds that it has run, until it returns false

  constructor(canvas, renderer, centres) {
    super();
    Object.assign(this, { canvas, renderer, points: sampleOf(centres) });
    this.start = scene.viewpoints.length ? photoView(scene.viewpoints[0], this.points) : overview(this.points);
    this.view = this.start;
    this.spareOrder = new Uint32Array(WIDTH * rowsFor(scene.packing.count));
    this.sorter = new Worker(URL.createObjectURL(new Blob([scene.sources["sorter.js"]], { type: "text/javascript" })));
    this.sorter.onmessage = ({ data }) => (data.order ? this.takeOrder(data) : this.onPicked(data.picked));
    this.sorter.postMessage({ job: "hold", centres }, [centres.buffer]);
    new ResizeObserver(() => this.redraw()).observe(canvas.parentElement);
  }

  get camera() {
    const { clientWidth, clientHeight } = this.canvas.parentElement;
    const ratio = Math.min(devicePixelRatio, MAX_PIXEL_RATIO);
    const ownSize = [clientWidth, clientHeight].map((side) => Math.max(Math.round(ratio * side), 1));
    return cameraOf(this.view, this.videoSize ?? ownSize);
  }

  /** The camera in the page's pixels, with the place of its middle in the window. */
  get screenCamera() {
    const camera = this.camera, { left, top, width, height } = this.canvas.parentElement.getBoundingClientRect();
    const zoom = Math.min(width / camera.size[0], height / camera.size[1]);
    return { ...camera, focal: zoom * camera.focal, middle: [left + width / 2, top + height / 2] };
  }

  /** Go to a view at once, and end any motion. */
  look(view) {
    this.view = view;
    this.animate(null);
  }

  animate(motion) {
    Object.assign(this, { motion, motionStart: performance.now(), optics: null });
    this.dispatchEvent(new Event("move"));
    this.redraw();
  }

  glideTo(view, onArrival = () => {}) {
    const from = this.view, isCalm = matchMedia("(prefers-reduced-motion: reduce)").matches;
    this.animate((seconds) => {
      const hasArrived = isCalm || seconds >= GLIDE_SECONDS;
      this.view = hasArrived ? view : viewAlong([from, view], seconds / GLIDE_SECONDS);
      if (hasArrived) onArrival();
      return !hasArrived;
    });
  }

  /** Turn to the surface under a point of the window, and orbit about it from then on. */
  focusOn(point) {
    const { axes, position, focal, middle } = this.screenCamera;
    const ray = normalised(outOfFrame(axes, [...subtract(point, middle), focal]));
    this.sorter.postMessage({ job: "pick", camera: { position }, ray, spread: 5 / focal });
    this.waitFor(new Promise((resolve) => (this.onPicked = resolve))).then((distance) => {
      const angles = { ...anglesOf([axes[0], null, ray]), roll: 0 };
      if (distance) this.glideTo({ ...this.view, ...angles, distance, target: add(position, times(ray, distance)) });
    });
  }

  /** For what will change the picture when it comes. */
  waitFor(promise) {
    this.awaited = promise;
    this.redraw();
    return promise.finally(() => {
      if (this.awaited === promise) this.awaited = null;
      this.redraw();
    });
  }

  redraw() {
    this.canvas.setAttribute("aria-busy", true);
    this.request ??= requestAnimationFrame(() => this.frame());
  }

  frame() {
    if (this.motion && !this.motion((performance.now() - this.motionStart) / 1000)) this.motion = null;
    this.request = null;
    const camera = this.camera, place = String([camera.position, camera.axes[2]]);
    if (this.spareOrder && place !== this.sortedFor) {
      this.sorter.postMessage({ job: "sort", camera, order: this.spareOrder }, [this.spareOrder.buffer]);
      Object.assign(this, { spareOrder: null, sortedFor: place });
    }
    const { background, box, optics } = this;
    this.renderer.draw(camera, { background, box, optics, near: NEAR * Math.min(this.start.distance, 1) });
    this.dispatchEvent(new Event("draw"));
    if (this.motion) this.redraw();
    else if (this.spareOrder && !this.awaited) this.canvas.setAttribute("aria-busy", false);
  }

  takeOrder({ order, count, milliseconds }) {
    this.renderer.setOrder(order, count);
    this.spareOrder = order;
    this.canvas.dataset.sortMilliseconds = milliseconds.toFixed(1);
    this.redraw();
  }
}
