# Build with `tox -e docs`. docs/_site.py adds the navigation and the generated pages.
site_name: Treadle
site_description: A neural-network trainer for PyTorch, JAX and NumPy
use_directory_urls: false
hooks: [docs/_site.py]
watch: [packages]
exclude_docs: |
  /_site.py
  __pycache__/
not_in_nav: /source/
extra_css: [_site.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # web fonts would come from another host
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: teal }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal }
  features:
    [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight, toc.follow]

markdown_extensions:
  - def_list
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as on GitHub, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search:
      separator: '[\s\-.,:()\[\]/=`"]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/*/src]
          options:
            allow_inspection: false  # read the source, so that no framework is needed
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            filters: ["!^_", "^__(call|len|iter|getitem|contains|enter|array)__$", "!^test_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true
            line_length: 80
