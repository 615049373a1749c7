site_name: train-conformance
site_dir: build/site
use_directory_urls: false # so that the site opens from a folder, with no server

theme:
  name: readthedocs
  highlightjs: false # it would load from another host; Pygments colours the code instead
  navigation_depth: 2

extra_css: [site.css]

exclude_docs: |
  *.py
  __pycache__/

hooks: [docs/mkdocs_hooks.py]

# Under --strict, a warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: "#"
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            inherited_members: true
            members_order: source
            filters: ["!^_"]
            separate_signature: true
            show_signature_annotations: true

nav:
  - Home: index.md
  - sessions.md
  - Tutorials:
      - Check your training step: tutorial-step.md
      - Check a resume and a sync: tutorial-loop.md
      - Check a port: tutorial-port.md
      - Check a backend: tutorial-backend.md
  - Guides to your own training:
      - own-step.md
      - own-step-jax.md
      - weights.md
      - syncs.md
      - resume.md
      - recording.md
      - compare.md
      - golden.md
  - Guides to the suite:
      - running.md
      - modes.md
      - fuzzing.md
      - components.md
      - devices.md
      - gpu.md
      - reports.md
      - cases.md
      - models.md
      - adapters.md
  - Backends:
      - torch.md
      - jax.md
      - megengine.md
      - keras.md
      - mlx.md
      - torchrec.md
      - transformers.md
      - porting.md
  - Reference:
      - glossary.md
      - own-step-methods.md
      - verdicts.md
      - faults.md
      - declarations.md
      - results.md
      - weight-sources.md
      - name-maps.md
      - check-results.md
      - compare-bound.md
      - api.md
      - api-adapter.md
      - api-spec.md
  - Contributing:
      - architecture.md
      - contributing.md
      - extending.md
