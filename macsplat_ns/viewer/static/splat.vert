// A quad around each Gaussian on the picture. The arithmetic and its constants are gsplat's, as in render/.

uniform highp usampler2D order, centres;
uniform highp usampler2DArray numbers;
uniform highp isampler2DArray harmonics;
uniform vec4 offsets[3], steps[3];
uniform int count;
uniform mat3 worldFromCamera, worldFromBox;
uniform vec3 position, boxCentre, boxSides;
uniform vec2 size;
uniform float focal, near, opacityOutside;

flat out vec4 paint;
flat out vec4 whitening; // from pixels to standard deviations
flat out vec2 centre;

const float BLUR = 0.3, MARGIN = 0.15, MIN_ALPHA = 1.0 / 255.0;

ivec2 texel(int index) {
  return ivec2(index % WIDTH, index / WIDTH);
}

vec4 unpack(ivec2 at, int layer) {
  return offsets[layer] + steps[layer] * vec4(texelFetch(numbers, ivec3(at, layer), 0));
}

mat3 rotation(vec4 quat) {
  float w = quat.x, x = quat.y, y = quat.z, z = quat.w;
  return mat3(1.0) + 2.0 / dot(quat, quat) * mat3(
    -y * y - z * z, x * y + w * z, x * z - w * y,
    x * y - w * z, -x * x - z * z, y * z + w * x,
    x * z + w * y, y * z - w * x, -x * x - y * y);
}

#if COEFFICIENTS > 0
vec3 shade(ivec2 at, vec3 direction) {
  float x = direction.x, y = direction.y, z = direction.z, xx = x * x, yy = y * y, zz = z * z;
  float basis[15] = float[](
    -0.488603 * y, 0.488603 * z, -0.488603 * x,
    1.092548 * x * y, -1.092548 * y * z, 0.315392 * (3.0 * zz - 1.0), -1.092548 * x * z, 0.546274 * (xx - yy),
    -0.590044 * y * (3.0 * xx - yy), 2.890611 * x * y * z, -0.457046 * y * (5.0 * zz - 1.0),
    0.373176 * z * (5.0 * zz - 3.0), -0.457046 * x * (5.0 * zz - 1.0), 1.445306 * z * (xx - yy),
    -0.590044 * x * (xx - 3.0 * yy));
  vec3 sum = vec3(0.0);
  for (int layer = 0; layer < COEFFICIENTS; layer++) {
    vec3 root = vec3(texelFetch(harmonics, ivec3(at, layer), 0).rgb) / 127.0;
    sum += basis[layer] * root * abs(root);
  }
  return float(MAX_HARMONIC) * sum;
}
#endif

void main() {
  gl_Position = vec4(0.0, 0.0, 2.0, 1.0); // clipped, unless it gets to the end
  int place = gl_InstanceID * BATCH + gl_VertexID / 4;
  if (place >= count) return;
  ivec2 at = texel(int(texelFetch(order, texel(place), 0).r));
  vec3 mean = uintBitsToFloat(texelFetch(centres, at, 0).xyz), point = (mean - position) * worldFromCamera;
  vec4 shape = unpack(at, 1);
  bool isInside = all(lessThan(abs((mean - boxCentre) * worldFromBox), boxSides / 2.0));
  float opacity = shape.w * (isInside ? 1.0 : opacityOutside);
  if (point.z < near || opacity < MIN_ALPHA) return;

  vec2 slope = point.xy / point.z, limit = (0.5 + MARGIN) * size / focal, held = clamp(slope, -limit, limit);
  mat3 localFromWorld = transpose(rotation(unpack(at, 0)));
  vec3 spread = exp(shape.xyz) * (focal / point.z);
  vec3 across = spread * (localFromWorld * (worldFromCamera[0] - held.x * worldFromCamera[2]));
  vec3 upward = spread * (localFromWorld * (held.y * worldFromCamera[2] - worldFromCamera[1]));
  float xx = dot(across, across), xy = dot(across, upward), yy = dot(upward, upward);
  float gap = length(vec2((xx - yy) / 2.0, xy)), major = (xx + yy) / 2.0 + gap;
  // From the determinant, because a difference of large numbers would lose a needle's width.
  vec3 normal = cross(across, upward) / sqrt(major + 1e-20);
  vec2 sigmas = sqrt(vec2(major, dot(normal, normal)) + BLUR);
  vec2 along = xx > yy ? vec2((xx - yy) / 2.0 + gap, xy) : vec2(xy, (yy - xx) / 2.0 + gap);
  along = gap > 1e-6 ? normalize(along / gap) : vec2(1.0, 0.0);
  vec2 aside = vec2(-along.y, along.x), reach = sqrt(2.0 * log(opacity / MIN_ALPHA)) * sigmas;
  centre = size / 2.0 + focal * vec2(slope.x, -slope.y);
  if (any(greaterThan(abs(centre - size / 2.0), size / 2.0 + reach.x))) return;

  vec4 colour = unpack(at, 2);
#if COEFFICIENTS > 0
  colour.rgb += shade(HAS_PALETTE ? texel(int(colour.w)) : at, normalize(mean - position));
#endif
  paint = vec4(max(colour.rgb, 0.0), opacity);
  whitening = vec4(along / sigmas.x, aside / sigmas.y);
  vec2 corner = reach * (2.0 * vec2(gl_VertexID & 1, (gl_VertexID >> 1) & 1) - 1.0);
  gl_Position = vec4(2.0 * (centre + corner.x * along + corner.y * aside) / size - 1.0, 0.0, 1.0);
}
