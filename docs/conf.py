"""Sphinx's settings. `make docs` builds the site."""

import os
import sys
import tempfile
from importlib.metadata import version as installed
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

# The notebooks start from an empty cache, reach no server, and draw no progress bars.
_cache = tempfile.TemporaryDirectory()
os.environ.update(COVNET_CACHE=_cache.name, HF_HUB_OFFLINE="1", WANDB_MODE="disabled")
os.environ.update(TQDM_DISABLE="1", OMP_NUM_THREADS="1", COVNET_WORKERS="0")

project = "covnet"
release = installed(project)
extensions = [
    "myst_nb",
    "checks",
    "generated",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinxarg.ext",
]
default_role = "code"
smartquotes = False  # it would turn the two hyphens of an option into a dash
highlight_language = "none"
myst_enable_extensions = ["deflist"]
myst_heading_anchors = 3
exclude_patterns = ["**/.ipynb_checkpoints", "notebooks/runs"]
nb_execution_mode, nb_execution_timeout = "force", 600
nb_execution_in_temp = nb_execution_raise_on_error = nb_merge_streams = True
nb_output_stderr = "warn"
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
autodoc_typehints_format = "short"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
python_use_unqualified_type_names = True
add_module_names = False
toc_object_entries_show_parents = "hide"
html_theme = "furo"
html_static_path, html_css_files = ["static"], ["site.css"]
html_title = f"{project} {release}"
html_show_copyright = html_copy_source = False
maximum_signature_line_length = 90
