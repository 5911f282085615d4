site_name: jax-ops
theme: readthedocs
nav:
  - index.md
  - install.md
  - Tutorials: [tutorials/train.md, tutorials/simulate.md, tutorials/connectome.md]
  - Training: [scan.md, layers.md, gradients.md]
  - Simulating: [simulation.md, rules.md, from_brian2.md, recordings.md]
  - Operations: [sparse.md, synapses.md, encoding.md, linear.md, bits.md, templates.md, migrating.md]
  - Reference: [distributed.md, limits.md, performance.md, crossover.md, api.md, architecture.md]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions: [pycon, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "!^tree_", "^__call__$"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
