// Everything that touches WebGL.

const WIDTH = 4096; // of the textures that hold one texel for each Gaussian
const BATCH = 1024; // quads in an instance, because GPUs are slow to draw instances of only one
const MAX_PHOTO_SIDE = 4096;
const rowsFor = (count) => Math.max(Math.ceil(count / WIDTH), 1);

class Renderer {
  constructor(canvas) {
    const gl = (this.gl = canvas.getContext("webgl2", { alpha: false, antialias: false, depth: false }));
    if (!gl) throw new Error("This page needs WebGL2. Turn on hardware acceleration, or open it in another browser.");
    // Metal and Direct3D read `flat` varyings from a triangle's first vertex, and emulate OpenGL's last one slowly.
    // All vertices of a quad have the same values, so either convention draws the same image.
    const provokingVertex = gl.getExtension("WEBGL_provoking_vertex");
    provokingVertex?.provokingVertexWEBGL(provokingVertex.FIRST_VERTEX_CONVENTION_WEBGL);
    const { count, coefficients, harmonicsCount, maxHarmonic, hasPalette } = scene.packing;
    const constants = { WIDTH, BATCH, COEFFICIENTS: coefficients, MAX_HARMONIC: maxHarmonic, HAS_PALETTE: hasPalette };
    this.splats = this.compile("splat", constants);
    this.screen = this.compile("screen", {});
    // In bytes, faint Gaussians would be rounded away one by one.
    const hasFloats = gl.getExtension("EXT_color_buffer_float") || gl.getExtension("EXT_color_buffer_half_float");
    this.blendFormat = hasFloats ? gl.RGBA16F : gl.RGBA8;
    this.framebuffer = gl.createFramebuffer();
    this.textures = {};
    this.allocate("order", gl.R32UI, WIDTH, rowsFor(count));
    this.allocate("centres", gl.RGB32UI, WIDTH, rowsFor(count));
    this.allocate("numbers", gl.RGBA16UI, WIDTH, rowsFor(count), 3);
    this.allocate("harmonics", gl.RGB8I, WIDTH, rowsFor(harmonicsCount), Math.max(coefficients, 1));
    this.allocate("photo", gl.RGBA8, 1, 1);
    if (gl.getError()) throw new Error(`This device's GPU cannot hold ${count.toLocaleString("en")} Gaussians.`);
    const corners = Uint16Array.from({ length: 6 * BATCH }, (_, i) => 4 * Math.floor(i / 6) + [0, 1, 2, 2, 1, 3][i % 6]);
    gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, gl.createBuffer());
    gl.bufferData(gl.ELEMENT_ARRAY_BUFFER, corners, gl.STATIC_DRAW);
    gl.blendFunc(gl.ONE, gl.ONE_MINUS_SRC_ALPHA);
    this.count = 0;
  }

  compile(name, constants) {
    const gl = this.gl, program = gl.createProgram();
    const defines = Object.entries(constants).map(([key, value]) => `#define ${key} ${value}\n`).join("");
    const start = `#version 300 es\nprecision highp float;\nprecision highp int;\n${defines}`;
    for (const [kind, suffix] of [[gl.VERTEX_SHADER, "vert"], [gl.FRAGMENT_SHADER, "frag"]]) {
      const shader = gl.createShader(kind);
      gl.shaderSource(shader, start + scene.sources[`${name}.${suffix}`]);
      gl.compileShader(shader);
      gl.attachShader(program, shader);
    }
    gl.linkProgram(program);
    if (!gl.getProgramParameter(program, gl.LINK_STATUS)) {
      const logs = gl.getAttachedShaders(program).map((shader) => gl.getShaderInfoLog(shader));
      throw new Error(`This GPU cannot run the page: ${logs.join("")}${gl.getProgramInfoLog(program)}`);
    }
    const length = gl.getProgramParameter(program, gl.ACTIVE_UNIFORMS);
    const uniforms = Array.from({ length }, (_, index) => gl.getActiveUniform(program, index)).map(({ name, type }) => (
      { name: name.replace("[0]", ""), type, location: gl.getUniformLocation(program, name) }
    ));
    return { program, uniforms };
  }

  /** Each texture stays bound to a unit of its own, and has the name of its sampler. */
  allocate(name, format, width, height, layers) {
    const gl = this.gl, kind = layers ? gl.TEXTURE_2D_ARRAY : gl.TEXTURE_2D, earlier = this.textures[name];
    const unit = earlier?.unit ?? Object.keys(this.textures).length, texture = gl.createTexture();
    if (earlier) gl.deleteTexture(earlier.texture);
    this.textures[name] = { unit, texture };
    this.select(name);
    gl.bindTexture(kind, texture);
    for (const filter of [gl.TEXTURE_MIN_FILTER, gl.TEXTURE_MAG_FILTER]) gl.texParameteri(kind, filter, gl.NEAREST);
    if (layers) gl.texStorage3D(kind, 1, format, width, height, layers);
    else if (format) gl.texStorage2D(kind, 1, format, width, height);
    return texture;
  }

  select(name) {
    this.gl.activeTexture(this.gl.TEXTURE0 + this.textures[name].unit);
  }

  /** Whole rows, from the Gaussian `first` on. */
  upload(name, first, values, channels, layer) {
    const gl = this.gl, top = first / WIDTH, rows = values.length / channels / WIDTH;
    const format = { 1: gl.RED_INTEGER, 3: gl.RGB_INTEGER, 4: gl.RGBA_INTEGER }[channels];
    const type = { 1: gl.BYTE, 2: gl.UNSIGNED_SHORT, 4: gl.UNSIGNED_INT }[values.BYTES_PER_ELEMENT];
    this.select(name);
    if (layer === undefined) gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, top, WIDTH, rows, format, type, values);
    else gl.texSubImage3D(gl.TEXTURE_2D_ARRAY, 0, 0, top, layer, WIDTH, rows, 1, format, type, values);
  }

  setOrder(order, count) {
    this.upload("order", 0, order.subarray(0, WIDTH * rowsFor(count)), 1);
    this.count = count;
  }

  setPhoto(bitmap) {
    const gl = this.gl, kind = gl.TEXTURE_2D;
    this.allocate("photo");
    gl.texImage2D(kind, 0, gl.RGBA, gl.RGBA, gl.UNSIGNED_BYTE, bitmap);
    gl.generateMipmap(kind);
    gl.texParameteri(kind, gl.TEXTURE_MIN_FILTER, gl.LINEAR_MIPMAP_LINEAR);
    gl.texParameteri(kind, gl.TEXTURE_MAG_FILTER, gl.LINEAR);
    for (const wrap of [gl.TEXTURE_WRAP_S, gl.TEXTURE_WRAP_T]) gl.texParameteri(kind, wrap, gl.CLAMP_TO_EDGE);
  }

  use({ program, uniforms }, values) {
    const gl = this.gl;
    const setters = {
      [gl.FLOAT]: "uniform1fv",
      [gl.FLOAT_VEC2]: "uniform2fv",
      [gl.FLOAT_VEC3]: "uniform3fv",
      [gl.FLOAT_VEC4]: "uniform4fv",
    };
    gl.useProgram(program);
    for (const { name, type, location } of uniforms) {
      const numbers = [this.textures[name]?.unit ?? values[name] ?? []].flat(2).map(Number);
      if (!numbers.length) continue;
      if (type === gl.FLOAT_MAT3) gl.uniformMatrix3fv(location, false, numbers);
      else gl[setters[type] ?? "uniform1iv"](location, numbers);
    }
  }

  /** With `optics`, the photo is drawn in the splat's place. */
  draw({ axes, position, focal, size }, { near, background, box, optics }) {
    const gl = this.gl, canvas = gl.canvas;
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.framebuffer);
    if (!this.textures.blended || canvas.width !== size[0] || canvas.height !== size[1]) {
      [canvas.width, canvas.height] = size;
      const texture = this.allocate("blended", this.blendFormat, ...size);
      gl.framebufferTexture2D(gl.FRAMEBUFFER, gl.COLOR_ATTACHMENT0, gl.TEXTURE_2D, texture, 0);
      gl.viewport(0, 0, ...size);
    }
    gl.clear(gl.COLOR_BUFFER_BIT);
    gl.enable(gl.BLEND);
    const count = optics ? 0 : this.count;
    this.use(this.splats, {
      ...scene.packing, count, position, focal, size, near, worldFromCamera: axes,
      worldFromBox: box?.axes, boxCentre: box?.centre, boxSides: box?.sides, opacityOutside: box?.opacityOutside ?? 1,
    });
    gl.drawElementsInstanced(gl.TRIANGLES, 6 * BATCH, gl.UNSIGNED_SHORT, 0, Math.ceil(count / BATCH));

    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    gl.disable(gl.BLEND);
    const lens = optics && {
      intrinsics: [optics.fl_x / optics.w, optics.fl_y / optics.h, optics.cx / optics.w, optics.cy / optics.h],
      radial: [optics.k1, optics.k2, optics.k3, optics.k4],
      tangential: [optics.p1, optics.p2],
      isFisheye: optics.fisheye,
    };
    this.use(this.screen, { background, size, focal, showsPhoto: Boolean(optics), ...lens });
    gl.drawArrays(gl.TRIANGLES, 0, 3);
  }
}
