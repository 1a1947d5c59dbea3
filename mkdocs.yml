site_name: jaxkv
site_description: Sparse gradients and optimizers for large embedding tables in JAX.
site_dir: build/site
use_directory_urls: false # So that the site can be read from the disk.
theme: readthedocs
hooks: [docs/hooks.py]
exclude_docs: |
  /hooks.py
  __pycache__/

nav:
  - Home: index.md
  - Begin: [getting-started.md, choosing.md, frameworks.md, keras.md]
  - Write a step: [sparse-gradients.md, optimizers.md, composition.md, catch-up.md, precision.md]
  - Run a job: [trainer.md, raw-ids.md, resuming.md, checkpoints.md, serving.md, daily.md]
  - Scale up: [sharding.md, offload.md, hosts.md, kvstore.md]
  - Go faster: [cost.md, kernels.md, accelerators.md, performance.md]
  - Look up: [api.md, migration.md, formats.md, architecture.md]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py]
            heading_level: 3
            members_order: source
            # Only jaxkv and JAX call these.
            filters: ["!^_", "!^tree_", "!^(opened|with_keys|moved_into|saving_group|(to|from)_portable)$"]
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            show_bases: false
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }
