site_name: slotseg
site_description: Find the objects in images and video, with no labels
theme: readthedocs
hooks:
  - scripts/mkdocs_hooks.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            filters: ["!^_"]
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
