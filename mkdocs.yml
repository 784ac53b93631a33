site_name: splatkit
site_dir: build/site
use_directory_urls: false # So that the site also opens from disk.
strict: true
validation: { omitted_files: warn, unrecognized_links: warn, absolute_links: warn, anchors: warn }
hooks: [scripts/site_hooks.py]
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another host.
markdown_extensions: [toc: { permalink: "#", toc_depth: 3 }]
nav:
  - splatkit: index.md
  - Start: [install.md, tutorial.md, capturing.md, troubleshooting.md, glossary.md]
  - Guides:
      - training.md
      - viewer.md
      - export.md
      - surveys.md
      - meshes.md
      - rendering.md
      - python.md
      - methods.md
      - large-scenes.md
      - launchers.md
      - elastic.md
      - dynamic.md
      - reflections.md
      - fields.md
      - performance.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/python.md
      - reference/conventions.md
      - reference/combinations.md
      - reference/platforms.md
      - reference/captures.md
      - reference/solving.md
      - reference/data-sets.md
      - reference/recipe.md
      - reference/corrections.md
      - reference/runs.md
      - reference/viewer.md
      - reference/exports.md
      - reference/scale.md
      - reference/methods.md
      - reference/hooks.md
      - reference/compatibility.md
      - reference/kernels.md
  - Formats: [formats/models.md, formats/skz.md, formats/methods.md, formats/json.md, formats/onnx.md]
  - Project: [contributing.md, architecture.md, gpu.md, changelog.md, credits.md]
