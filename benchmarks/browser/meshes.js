// Draws a GLB as three.js does by default: sRGB out, no tone mapping, and antialiasing on.
import * as THREE from "three";
import { GLTFLoader } from "three/addons/loaders/GLTFLoader.js";

/** A PNG's data URL for each camera, on a transparent background. */
export async function draw({ url, cameras }) {
  const renderer = new THREE.WebGLRenderer({ antialias: true, alpha: true });
  const { scene } = await new GLTFLoader().loadAsync(url);
  const camera = new THREE.PerspectiveCamera();
  return cameras.map(({ toWorld, fx, fy, cx, cy, width, height, near }) => {
    renderer.setSize(width, height);
    new THREE.Matrix4().set(...toWorld).decompose(camera.position, camera.quaternion, camera.scale);
    const sides = [-cx / fx, (width - cx) / fx, cy / fy, (cy - height) / fy];
    camera.projectionMatrix.makePerspective(...sides.map((side) => side * near), near, 1e4 * near);
    renderer.render(scene, camera);
    return renderer.domElement.toDataURL();
  });
}
