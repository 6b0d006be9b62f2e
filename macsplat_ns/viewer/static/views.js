// A view is where the user looks: {target, yaw, pitch, roll, distance, field}. `field` holds the tangents of half the
// width and height that it wants to show. A camera is a view fitted to a picture: {axes, position, focal, size}.

const scene = JSON.parse(document.getElementById("description").textContent);
const MAX_FILL = 1.6; // to fill the window, a view's field is enlarged by up to this, and loses its edges

const LEVEL = (() => {
  const right = normalised(cross(scene.down, Math.abs(scene.down[2]) < 0.9 ? [0, 0, 1] : [0, 1, 0]));
  return [right, scene.down, cross(right, scene.down)];
})();

const axesOf = ({ yaw, pitch = 0, roll = 0 }) => turned(turned(turned(LEVEL, 1, yaw), 0, pitch), 2, roll);

function cameraOf(view, size) {
  const axes = axesOf(view), focals = size.map((side, i) => side / 2 / view.field[i]);
  const focal = Math.min(Math.max(...focals), MAX_FILL * Math.min(...focals));
  return { axes, position: subtract(view.target, times(axes[2], view.distance)), focal, size };
}

function anglesOf([right, , forward]) {
  const [x, y, z] = intoFrame(LEVEL, forward), across = intoFrame(LEVEL, right);
  const yaw = Math.hypot(x, z) > 1e-5 ? Math.atan2(x, z) : Math.atan2(-across[2], across[0]);
  const pitch = Math.atan2(-y, Math.hypot(x, z)), [cos, sin] = intoFrame(axesOf({ yaw, pitch }), right);
  return { yaw, pitch, roll: Math.atan2(sin, cos) };
}

/** From a photo's camera, about what is in the middle of it. `points` are a sample of the splat's centres. */
function photoView({ axes, position, optics }, points) {
  const field = [optics.w / 2 / optics.fl_x, optics.h / 2 / optics.fl_y];
  const ahead = points.map((point) => intoFrame(axes, subtract(point, position))).filter((point) => point[2] > 0);
  const central = ahead.filter(([x, y, z]) => Math.abs(x) < 0.4 * field[0] * z && Math.abs(y) < 0.4 * field[1] * z);
  const distance = quantile((central.length > 10 ? central : ahead).map((point) => point[2]), 0.4) ?? 1;
  return { target: add(position, times(axes[2], distance)), ...anglesOf(axes), distance, field };
}

/** For a splat with no cameras. */
function overview(points) {
  const target = [0, 1, 2].map((axis) => quantile(points.map((point) => point[axis]), 0.5));
  const radius = quantile(points.map((point) => Math.hypot(...subtract(point, target))), 0.7) || 1;
  return { target, yaw: 0, pitch: -0.2, roll: 0, distance: 2.5 * radius, field: [0.6, 0.5] };
}

// Views are blended as lists of numbers, so that the camera swings around its subject and does not cut through it.

const asNumbers = (view) => [...view.target, view.yaw, view.pitch, view.roll, Math.log(view.distance)];

function fromNumbers([x, y, z, yaw, pitch, roll, logDistance]) {
  return { target: [x, y, z], yaw, pitch, roll, distance: Math.exp(logDistance) };
}

/** The same view, with the yaw that is the shortest turn from another's. */
const turnedNear = (view, other) => ({
  ...view,
  yaw: view.yaw - 2 * Math.PI * Math.round((view.yaw - other.yaw) / (2 * Math.PI)),
});

/** On a cubic spline through the views, at `progress` from 0 to 1. It starts and ends at rest, unless it loops. */
function viewAlong(views, progress, isLoop = false) {
  const legs = isLoop ? views.length : views.length - 1, leg = Math.min(Math.floor(progress * legs), legs - 1);
  if (legs < 1) return views[0];
  const mirrored = (index) => legs - Math.abs(legs - Math.abs(index));
  const around = [-1, 0, 1, 2].map((step) => views[isLoop ? (leg + step + legs) % legs : mirrored(leg + step)]);
  for (const i of [1, 2, 3]) around[i] = turnedNear(around[i], around[i - 1]);
  const t = progress * legs - leg;
  const weights = [t * (t * (2 - t) - 1), t * t * (3 * t - 5) + 2, t * (t * (4 - 3 * t) + 1), t * t * (t - 1)];
  const pose = fromNumbers(around.map((view, i) => times(asNumbers(view), weights[i] / 2)).reduce(add));
  const field = [0, 1].map((axis) => Math.exp(interpolateMonotone(around.map((view) => Math.log(view.field[axis])), t)));
  return { ...pose, field };
}

/** Evaluate the cubic Hermite segment from `start` to `end` at `t`. Harmonic-mean tangents prevent overshoot. */
function interpolateMonotone([previous, start, end, next], t) {
  const delta = end - start;
  const computeTangent = (otherDelta) => (delta * otherDelta > 0 ? (2 * delta * otherDelta) / (delta + otherDelta) : 0);
  const tangentTerm = (1 - t) * computeTangent(start - previous) - t * computeTangent(next - end);
  return start + t * t * (3 - 2 * t) * delta + t * (1 - t) * tangentTerm;
}
