"use strict";
// The worker, which holds the centres. It sorts them by depth, and finds the surface along a ray.

const BITS = 11, BINS = 1 << BITS, MASK = BINS - 1;
let centres, keys, otherKeys, indices, otherIndices;

const jobs = {
  hold(message) {
    centres = message.centres;
    [keys, otherKeys, indices, otherIndices] = [0, 0, 0, 0].map(() => new Uint32Array(centres.length / 3));
  },

  /** Fill `order` with the Gaussians ahead of the camera, farthest first. */
  sort({ camera, order }) {
    const started = performance.now(), count = measureDepths(camera);
    sortKeys(count, order);
    postMessage({ order, count, milliseconds: performance.now() - started }, [order.buffer]);
  },

  /** The depth of the front of what lies within a cone. */
  pick({ camera: { position: [x, y, z] }, ray: [a, b, c], spread }) {
    for (const cone of [spread, 4 * spread]) {
      const depths = [];
      for (let i = 0; i < centres.length; i += 3) {
        const u = centres[i] - x, v = centres[i + 1] - y, w = centres[i + 2] - z, depth = a * u + b * v + c * w;
        if (depth > 0 && u * u + v * v + w * w < depth * depth * (1 + cone * cone)) depths.push(depth);
      }
      if (depths.length) return postMessage({ picked: Float64Array.from(depths).sort()[depths.length >> 2] });
    }
    postMessage({ picked: null });
  },
};

function measureDepths({ axes: [, , [a, b, c]], position: [x, y, z] }) {
  const depths = new Float32Array(keys.buffer), points = centres, found = indices;
  let count = 0;
  for (let i = 0, j = 0; j < points.length; i++, j += 3) {
    const depth = a * (points[j] - x) + b * (points[j + 1] - y) + c * (points[j + 2] - z);
    depths[count] = depth;
    found[count] = i;
    count += depth > 0 ? 1 : 0;
  }
  return count;
}

// A positive float's bits grow as its logarithm, so a far backdrop takes little precision from the subject.
function sortKeys(count, order) {
  const first = keys, second = otherKeys, found = indices, passed = otherIndices;
  let nearest = 0x7fffffff, farthest = 0;
  for (let i = 0; i < count; i++) {
    const key = first[i] | 0;
    if (key < nearest) nearest = key;
    if (key > farthest) farthest = key;
  }
  const shift = Math.max(32 - Math.clz32(farthest - nearest) - 2 * BITS, 0);
  const low = new Int32Array(BINS + 1), high = new Int32Array(BINS + 1);
  for (let i = 0; i < count; i++) {
    const key = (first[i] = (farthest - first[i]) >> shift);
    low[(key & MASK) + 1]++;
    high[(key >> BITS) + 1]++;
  }
  for (let bin = 0; bin < BINS; bin++) {
    low[bin + 1] += low[bin];
    high[bin + 1] += high[bin];
  }
  for (let i = count - 1; i >= 0; i--) { // backwards, so that of two at one depth the earlier is in front, as in gsplat
    const place = low[first[i] & MASK]++;
    second[place] = first[i] >> BITS;
    passed[place] = found[i];
  }
  for (let i = 0; i < count; i++) order[high[second[i]]++] = passed[i];
}

onmessage = ({ data }) => jobs[data.job](data);
