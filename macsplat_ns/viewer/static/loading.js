// From the blocks that packing.py writes to the renderer's textures.

const SAMPLE_SIZE = 5000;
const $ = (id) => document.getElementById(id);
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Each request names this page's splat, because the server at this address may since have been replaced. */
async function ask(address, options) {
  const response = await fetch(address, { ...options, headers: { "Splat-Id": scene.splatId } }).catch(() => {
    throw new Error("The viewer has stopped. Run mac-splat view again.");
  });
  if (response.status === 409) throw new Error((await response.json()).message);
  return response;
}

async function readBlock(index) {
  if (scene.isServed) return new Uint8Array(await (await ask(`blocks/${index}`)).arrayBuffer());
  if (!window.DecompressionStream) throw new Error("This browser is too old for this page. Open it in a newer one.");
  // The script runs while the rest of the file is still arriving.
  while (!$(`block-${index}`)?.nextElementSibling) {
    if (document.readyState !== "loading") throw new Error("This file is cut short. Ask for it again.");
    await pause(30);
  }
  const element = $(`block-${index}`), text = atob(element.textContent), bytes = new Uint8Array(text.length);
  element.remove();
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

/** `width` bytes of each of `count` Gaussians, from their byte `start` on, padded to whole rows of a texture. */
function interleaved(planes, count, start, width) {
  const bytes = new Uint8Array(WIDTH * rowsFor(count) * width);
  for (let byte = 0; byte < width; byte++) {
    for (let i = 0, from = (start + byte) * count; i < count; i++) bytes[i * width + byte] = planes[from + i];
  }
  return bytes.buffer;
}

/** Returns the centres. */
async function loadSplat(renderer, onProgress) {
  const { count, block, blockCount, coefficients, harmonicsCount } = scene.packing;
  const centres = new Float32Array(3 * count), firstOfHarmonics = Math.ceil(count / block);
  let next = readBlock(0);
  for (let index = 0; index < blockCount; index++) {
    const planes = await next;
    if (index + 1 < blockCount) next = readBlock(index + 1);
    if (index < firstOfHarmonics) {
      const first = index * block, size = Math.min(block, count - first);
      const bits = new Uint32Array(interleaved(planes, size, 0, 12));
      for (let i = 3; i < 3 * size; i++) bits[i] ^= bits[i - 3];
      centres.set(new Float32Array(bits.buffer, 0, 3 * size), 3 * first);
      renderer.upload("centres", first, bits, 3);
      for (const layer of [0, 1, 2]) {
        renderer.upload("numbers", first, new Uint16Array(interleaved(planes, size, 12 + 8 * layer, 8)), 4, layer);
      }
    } else {
      const first = (index - firstOfHarmonics) * block, size = Math.min(block, harmonicsCount - first);
      for (let layer = 0; layer < coefficients; layer++) {
        renderer.upload("harmonics", first, new Int8Array(interleaved(planes, size, 3 * layer, 3)), 3, layer);
      }
    }
    onProgress((index + 1) / blockCount);
  }
  return centres;
}

/** Steps of the golden ratio cannot fall in line with the rows of a photo. */
function sampleOf(centres) {
  const count = centres.length / 3;
  return Array.from({ length: Math.min(count, SAMPLE_SIZE) }, (_, i) => {
    const index = count > SAMPLE_SIZE ? Math.floor(((i * 0.6180339887) % 1) * count) : i;
    return Array.from(centres.subarray(3 * index, 3 * index + 3));
  });
}

async function loadPhoto(index) {
  const { optics: { w, h }, photo } = scene.viewpoints[index], answer = await ask(`photos/${index}`);
  if (!answer.ok) throw new Error(`${photo} is no longer in the result's folder.`);
  const share = Math.min(MAX_PHOTO_SIDE / Math.max(w, h), 1);
  const size = { resizeWidth: Math.round(share * w), resizeHeight: Math.round(share * h), resizeQuality: "high" };
  return createImageBitmap(await answer.blob(), { ...size, premultiplyAlpha: "none" }).catch(() => {
    throw new Error(`${photo} is damaged.`);
  });
}
