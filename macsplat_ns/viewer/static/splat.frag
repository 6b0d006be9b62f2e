flat in vec4 paint;
flat in vec4 whitening;
flat in vec2 centre;
out vec4 colour;

void main() {
  // Not interpolated from the corners, which a GPU snaps to a grid: too coarsely for Gaussians of one pixel.
  vec2 offset = (gl_FragCoord.xy - centre) * mat2(whitening);
  float alpha = min(0.999, paint.a * exp(-0.5 * dot(offset, offset)));
  colour = alpha < 1.0 / 255.0 ? vec4(0.0) : alpha * vec4(paint.rgb, 1.0);
}
