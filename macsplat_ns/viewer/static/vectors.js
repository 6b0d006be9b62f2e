"use strict";
// Vectors are arrays. A rotation is its three axes: right, down and forward.

const add = (a, b) => a.map((value, i) => value + b[i]);
const subtract = (a, b) => a.map((value, i) => value - b[i]);
const times = (a, factor) => a.map((value) => value * factor);
const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
const cross = (a, b) => [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]];
const normalised = (a) => times(a, 1 / Math.hypot(...a));
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const quantile = (values, share) => Float64Array.from(values).sort()[Math.floor(share * (values.length - 1))];

const intoFrame = (axes, vector) => axes.map((axis) => dot(axis, vector));
const outOfFrame = (axes, vector) => axes.map((axis, i) => times(axis, vector[i])).reduce(add);

/** Turned about one of its own axes. */
function turned(axes, about, angle) {
  const first = (about + 1) % 3, second = (about + 2) % 3, cos = Math.cos(angle), sin = Math.sin(angle);
  const result = [...axes];
  result[first] = add(times(axes[first], cos), times(axes[second], sin));
  result[second] = add(times(axes[second], cos), times(axes[first], -sin));
  return result;
}
