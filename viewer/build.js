// Bundles the viewer. With --check it only says whether dist/ is current.
//
//   dist/index.html the whole page. It is committed, so that installing splatkit needs no Node.
//   build/plugin/   the three.js plug-in, for `npm pack` and the example
//   build/src/      each source file as a module that a browser can import, for tests and benchmarks

import fs from "node:fs";
import path from "node:path";
import { build } from "esbuild";

process.chdir(import.meta.dirname);
/** The folders of the npm packages that have been bundled. */
const packages = new Set();

const read = (file) => fs.readFileSync(file, "utf8").replaceAll("\r", "");

async function bundle(options) {
  const { outputFiles, metafile } = await build({
    absWorkingDir: import.meta.dirname,
    bundle: true,
    minify: true,
    target: "es2022",
    legalComments: "none",
    external: ["three", "node:*"], // Only the half of glTF Transform that is for Node imports those.
    preserveSymlinks: true,
    metafile: true,
    write: false,
    ...options,
  });
  for (const input of Object.keys(metafile.inputs)) {
    const [folder] = input.match(/.*node_modules\/(@[^/]+\/)?[^/]+/) ?? [];
    if (folder) packages.add(folder);
  }
  return outputFiles;
}

function licences() {
  const texts = [...packages].sort().map((folder) => {
    const { name, version } = JSON.parse(read(`${folder}/package.json`));
    const file = fs.readdirSync(folder).find((each) => /^licen[cs]e/i.test(each));
    return `${name} ${version}\n\n${read(`${folder}/${file}`).trim()}\n`;
  });
  return texts.join("\n\n");
}

const isStale = (file) => !fs.existsSync(file.path) || read(file.path) !== file.text;

/** Tests that run side by side each build, so nobody may see half a file. */
function write(file) {
  const partial = `${file.path}.${process.pid}`;
  fs.mkdirSync(path.dirname(file.path), { recursive: true });
  fs.writeFileSync(partial, file.text);
  fs.renameSync(partial, file.path);
}

const [worker] = await bundle({ entryPoints: ["src/loading/worker.js"] });
const define = { WORKER_TEXT: JSON.stringify(worker.text) };
const [script, style] = await bundle({
  entryPoints: ["src/app/main.js", "src/app/page.css"],
  outdir: "dist",
  define,
});
const page = {
  path: "dist/index.html",
  text: read("index.html")
    .replace(
      '<link rel="stylesheet" href="src/app/page.css">',
      () => `<style>${style.text}</style>`,
    )
    .replace(
      '<script type="module" src="src/app/main.js">',
      () => `<!-- This page includes:\n\n${licences()}-->\n<script type="module">${script.text}`,
    ),
};

if (!process.argv.includes("--check")) {
  const asModules = { format: "esm", minify: false, define };
  const others = [
    ...(await bundle({
      ...asModules,
      entryPoints: ["src/three/index.js"],
      outdir: "build/plugin",
    })),
    ...(await bundle({
      ...asModules,
      entryPoints: ["src/**/*.js"],
      outdir: "build/src",
      splitting: true,
    })),
    { path: "build/plugin/LICENSES.txt", text: licences() },
  ];
  for (const file of [page, ...others].filter(isStale)) write(file);
} else if (isStale(page)) {
  console.error("viewer/dist is older than its sources. Run `npm run build` in viewer/.");
  process.exitCode = 1;
}
