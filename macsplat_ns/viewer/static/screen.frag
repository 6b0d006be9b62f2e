// The blended Gaussians over the background, or else the photo, looked up through its lens so that the two line up.

uniform highp sampler2D blended, photo;
uniform vec3 background;
uniform vec2 size, tangential;
uniform vec4 intrinsics, radial; // the intrinsics are in shares of the photo
uniform float focal;
uniform bool showsPhoto, isFisheye;
out vec4 colour;

vec2 distorted(vec2 slope) {
  float square = dot(slope, slope), radius = sqrt(square);
  if (isFisheye) {
    float angle = atan(radius), s = angle * angle;
    return slope * angle / max(radius, 1e-8) * (1.0 + dot(radial, vec4(s, s * s, s * s * s, s * s * s * s)));
  }
  vec2 bent = slope * (1.0 + dot(radial.xyz, vec3(square, square * square, square * square * square)));
  return bent + 2.0 * slope * dot(tangential.yx, slope) + square * tangential.yx;
}

void main() {
  vec4 splat = texelFetch(blended, ivec2(gl_FragCoord.xy), 0);
  colour = vec4(splat.rgb + (1.0 - splat.a) * background, 1.0);
  if (!showsPhoto) return;
  vec2 slope = (gl_FragCoord.xy - size / 2.0) / focal * vec2(1.0, -1.0);
  vec2 at = distorted(slope) * intrinsics.xy + intrinsics.zw;
  vec4 seen = texture(photo, at);
  // Far outside the photo, a lens's polynomial folds back into it.
  bool isInside = all(lessThan(abs(at - 0.5), vec2(0.5))) && length(distorted(1.01 * slope)) >= length(distorted(slope));
  colour = vec4(mix(background, seen.rgb, isInside ? seen.a : 0.0), 1.0);
}
