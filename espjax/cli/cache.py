"""The compilation cache of the command line."""

import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any


def use_compilation_cache() -> None:
    """Keep compiled programs between commands, unless the user has set JAX's cache already."""
    import jax
    import platformdirs

    folder = jax.config.values["jax_compilation_cache_dir"]
    if folder is None:
        folder = str(platformdirs.user_cache_path("espjax") / "xla")
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    show = warnings.showwarning

    def drop_damaged_entry(message: Any, *details: Any, **more: Any) -> None:
        # JAX never replaces an entry that a kill or a full disk cut short.
        if not re.match("Error (reading|writing) persistent compilation cache entry", str(message)):
            return show(message, *details, **more)
        # The warning names only the program, but comes from the frame that caught the error.
        caught = sys.exc_info()[2]
        key = caught and caught.tb_frame.f_locals.get("cache_key")
        if not (key and os.access(folder, os.W_OK)):
            return show(message, *details, **more)
        return Path(folder, f"{key}-cache").unlink(missing_ok=True)

    warnings.showwarning = drop_damaged_entry
